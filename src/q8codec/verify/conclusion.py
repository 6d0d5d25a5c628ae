"""From what was found in a model to its report: what fails, and what an OK is limited to."""

from q8codec.files.source import Source
from q8codec.llama_cpp.objections import loading_objections, running_objections
from q8codec.storage.identify import Format
from q8codec.verify.report import Failure, VerifyReport, failures_of
from q8codec.verify.request import Request
from q8codec.verify.structure.contradictions import contradictions
from q8codec.verify.structure.holes import trailing_notes, zero_norms
from q8codec.verify.tensors import causes
from q8codec.verify.tensors.causes import Situation
from q8codec.verify.tensors.findings import Findings

_SOUND_BUT_INEXACT = ("within bound", "rounding", "plausible", "close")


def _tensor_failures(found: Findings, situation: Situation) -> tuple[list[Failure], list[Failure]]:
    """A sentence for each tensor that did not pass, and the summary of them."""
    failed = {each.name: each for each in found.tensors if each.status == "failed"}
    each = [causes.sentence(tensor) for tensor in failed.values()]
    each += [f"tensor {name!r} of the source is missing" for name in found.missing]
    reshaped = [causes.sentence(failed[name]) for name in found.reshaped]
    unpaired = {*found.added, *found.reshaped}
    by_values = [tensor for name, tensor in failed.items() if name not in unpaired]
    summary = causes.of_pairing(reshaped, found.added, found.missing)
    summary += causes.of_values(by_values, situation)
    unchecked = [causes.sentence(t) for t in found.tensors if t.status == "unchecked"]
    plausible = sum(tensor.status == "plausible" for tensor in found.tensors)
    is_unproved = plausible and not situation.request.unknown_imatrix
    unproved = [causes.of_unproved(plausible, situation)] if is_unproved else []
    return (
        failures_of("tensor", each) + failures_of("unchecked", unchecked + unproved),
        failures_of("tensor", summary)
        + failures_of("unchecked", causes.once(unchecked, "could not be checked") + unproved),
    )


def conclude(
    model: Source, request: Request, situation: Situation, found: Findings, of_keys: list[Failure]
) -> VerifyReport:
    of_tensors, summary = _tensor_failures(found, situation)
    others = failures_of("damage", [*found.failures, *zero_norms(model)]) + of_keys
    others += failures_of("contradiction", contradictions(model))
    inexact = [each.name for each in found.tensors if each.status in _SOUND_BUT_INEXACT]
    is_exact = None if request.source is None else not (of_tensors or others or inexact)
    if request.require_exact and inexact:
        others += failures_of("inexact", [causes.of_inexact(inexact, situation)])
    is_gguf = model.format == Format.GGUF
    loading = loading_objections(model) if is_gguf else ["bare blocks are not a GGUF file"]
    running = running_objections(model) if is_gguf else []
    if request.require_ggml or request.require_runnable:
        required = [f"ggml is required to load it, but would not: {why}" for why in loading]
        others += failures_of("unloadable", required)
    if request.require_runnable:  # these include any types that were found to crash it
        required = [f"llama.cpp is required to run it, but will not: {why}" for why in running]
        others = [each for each in others if each.kind != "unrunnable"]
        others += failures_of("unrunnable", required)
    limits = ["for the tensors only"] if request.tensors_only else []
    if any(each.status == "plausible" for each in found.tensors):
        limits.append("as far as can be seen without the importance matrix")
    return VerifyReport(
        path=situation.model,
        failures=of_tensors + others,
        summary=summary + others,
        limits=limits,
        exact=is_exact,
        is_gguf=is_gguf,
        ggml_loads=not loading,
        ggml_objections=loading,
        llama_cpp_objections=running,
        tensors=found.tensors,
        notes=found.notes + trailing_notes(model.headers),
    )

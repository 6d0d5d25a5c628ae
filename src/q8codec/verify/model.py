"""`verify_model`: a model's structure and values and, given its source, its errors and metadata."""

import os
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from q8codec.errors import DamagedFileError, DataError
from q8codec.files.opening import open_model
from q8codec.files.source import Source
from q8codec.files.types import block_type
from q8codec.files.walk import Progress
from q8codec.llama_cpp.objections import (
    loading_objections,
    mistyped_tensors,
    running_objections,
    runs_as,
    type_objections,
)
from q8codec.models.raw import is_a_container
from q8codec.recipes.stamp import claims_imatrix
from q8codec.storage.folders import LocalFolder
from q8codec.storage.identify import Format
from q8codec.storage.stores import InputFile, PathLike
from q8codec.verify.bare import as_bare_blocks
from q8codec.verify.keys.verdict import judge_keys
from q8codec.verify.pairing import Pairing, pair_models
from q8codec.verify.report import VerifyReport
from q8codec.verify.sources import open_source
from q8codec.verify.structure.contradictions import contradictions
from q8codec.verify.structure.holes import trailing_notes, zero_norms
from q8codec.verify.tensors import causes, findings
from q8codec.verify.tensors.causes import Situation
from q8codec.verify.tensors.findings import Findings

NOT_GGUF = "bare blocks are not a GGUF file"
_SOUND_BUT_INEXACT = ("within bound", "rounding", "above floor", "close")


def _spoiled_types(pairing: Pairing) -> list[str]:
    """Types that crash llama.cpp, unless the model only took them over from its source."""
    source, model = pairing.expected, pairing.actual
    spoiled = [
        name
        for name in mistyped_tensors(model)
        if name in source.tensors
        and (source.is_converted or runs_as(name, source.tensors[name].type))
    ]
    return [
        f"llama.cpp would crash on this file: {why}. Make it again from the source"
        for why in type_objections(model, spoiled)
    ]


def _against(
    pairing: Pairing, imatrix: PathLike | None, threads: int | None, progress: Progress | None
) -> tuple[Findings, int | None]:
    """With the number of keys that agree."""
    source, model = pairing.expected, pairing.actual
    if source.tensors and not pairing.shared:
        raise DataError(
            f"{model.place} and {source.place} share no tensor name; if a converter renamed"
            " them, give its unquantized GGUF as the source, or the folder with config.json"
        )
    keys = judge_keys(pairing)  # first, as it may show that there can be no verdict
    found = findings.against(pairing, imatrix, threads, progress)
    found.failures += [*_spoiled_types(pairing), *keys.failures]
    found.notes += [*pairing.notes, *keys.notes]
    return found, keys.matching


def _tensor_failures(found: Findings, situation: Situation) -> tuple[list[str], list[str]]:
    """A sentence for each tensor that did not pass, and the summary of them."""
    failed = {each.name: each for each in found.tensors if each.status == "failed"}
    each = [causes.sentence(tensor) for tensor in failed.values()]
    reshaped = [causes.sentence(failed[name]) for name in found.reshaped]
    unpaired = {*found.added, *found.reshaped}
    by_values = [tensor for name, tensor in failed.items() if name not in unpaired]
    missing = [f"tensor {name!r} of the source is missing" for name in found.missing]
    unchecked = [causes.sentence(t) for t in found.tensors if t.status == "unchecked"]
    return [*each, *missing, *unchecked], [
        *causes.of_pairing(reshaped, found.added, found.missing),
        *causes.of_values(by_values, situation),
        *causes.once(unchecked, "could not be checked"),
    ]


def _verdict(
    model: Source, found: Findings, situation: Situation, *, exact: bool, ggml: bool, runnable: bool
) -> VerifyReport:
    of_tensors, summary = _tensor_failures(found, situation)
    others = [*found.failures, *contradictions(model), *zero_norms(model)]
    inexact = [each.name for each in found.tensors if each.status in _SOUND_BUT_INEXACT]
    is_exact = None if situation.source is None else not (of_tensors or others or inexact)
    if exact and inexact:
        others.append(causes.of_inexact(inexact, situation))
    is_gguf = model.format == Format.GGUF
    loading = loading_objections(model) if is_gguf else [NOT_GGUF]
    running = running_objections(model) if is_gguf else []
    if ggml or runnable:
        others += [f"ggml is required to load it, but would not: {why}" for why in loading]
    if runnable:
        untold = [why for why in running if not any(why in told for told in others)]
        others += [f"llama.cpp is required to run it, but will not: {why}" for why in untold]
    return VerifyReport(
        ok=not (of_tensors or others),
        failures=of_tensors + others,
        exact=is_exact,
        ggml_loads=not loading,
        ggml_objections=loading,
        tensors=found.tensors,
        llama_cpp_objections=running,
        notes=found.notes + trailing_notes(model.headers),
        summary=summary + others,
    )


def _open(
    path: PathLike,
    source: PathLike | None,
    base: PathLike | None,
    type: str | None,
    stack: ExitStack,
) -> tuple[Source, Source | None]:
    """The model and its source. The source may be a long download, so a damaged model has none."""
    origin = None
    if source is not None and os.path.isfile(path):
        file = stack.enter_context(closing(InputFile(path)))
        if not is_a_container(file):
            origin = stack.enter_context(open_source(source, base))
            if origin.format == Format.NPY:
                return as_bare_blocks(file, origin, block_type(type or "Q8_0")), origin
    if type is not None:
        raise DataError("a type is only for bare blocks, with an npy file as their source")
    try:
        model = stack.enter_context(open_model(path, Format.GGUF, allow_faults=True))
    except DamagedFileError as error:
        model = Source(LocalFolder(Path()), os.fspath(path))
        model.faults.append(str(error))
    if source is not None and not model.faults:
        origin = stack.enter_context(open_source(source, base, beside=model))
    return model, origin


def verify_model(
    path: PathLike,
    source: PathLike | None = None,
    *,
    base: PathLike | None = None,
    type: str | None = None,
    imatrix: PathLike | None = None,
    tensors_only: bool = False,
    require_exact: bool = False,
    require_ggml: bool = False,
    require_runnable: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> VerifyReport:
    """Prove a GGUF model sound, or say where it is not.

    Without a source, this checks the structure, that every value is finite, that the file has no
    holes, and that it does not contradict itself. With one, it works out what every tensor and key
    should be, and any difference fails unless a rule shows that it is harmless. Damage to the model
    is reported, and only what stops the check itself is raised.

    Args:
        path: A GGUF file or any of its shards, a folder or an `hf://` address. With an npy file as
            the source, it can also be a file of bare blocks.
        source: What the model was made from: a GGUF, safetensors, npz or npy file, or a Hugging
            Face model in a folder or at an `hf://` address. A LoRA adapter is merged into its base.
        base: The model that such an adapter was trained on, in place of the one that it names.
        type: The type of bare blocks, if it is not Q8_0.
        imatrix: The importance matrix that the model was quantized with. Without it, tensors that
            followed it can be sound but not "exact". It needs a source.
        tensors_only: Do not compare the metadata with the source's. It needs a source.
        require_exact: Also fail unless every tensor is "exact" or "equal". It needs a source.
        require_ggml: Also fail unless llama.cpp's loader would read the container.
        require_runnable: Also fail on anything that is known to stop llama.cpp from running the
            model, such as a missing architecture or tokenizer.
        threads: The number of threads, as for `quantize_model`.
        progress: Called as `progress(done, total)` with counts of the model's bytes.

    Returns:
        A report, which is true if nothing failed and nothing was left unchecked.

    Raises:
        FileError: A file cannot be found or read, or changed meanwhile, or the source is damaged.
        DataError: The metadata cannot be compared and `tensors_only` was not given, or the two
            share no tensor name, or the source is quantized in a scheme that q8codec does not
            read, or the importance matrix is another model's, or an argument cannot be used.

    Example:
        >>> model, source = "fixtures/models/tiny-q8.gguf", "fixtures/models/tiny-f16.gguf"
        >>> report = q8codec.verify_model(model, source)
        >>> report.ok, report.exact, report.tensors[0].status
        (True, True, 'exact')
    """
    if source is None:
        needing = {"require_exact": require_exact, "imatrix": imatrix, "tensors_only": tensors_only}
        if given := [name for name, value in needing.items() if value]:
            raise DataError(f"{given[0]} needs a source")
    if base is not None and source is None:
        raise DataError("--base (in Python, base=) needs an adapter as the source")
    with ExitStack() as stack:
        model, origin = _open(path, source, base, type, stack)
        if model.faults:
            exact = None if source is None else False
            return VerifyReport(False, model.faults, exact, summary=model.faults)
        if source is None or origin is None:
            found, matching_keys = findings.alone(model, threads, progress), None
        else:
            pairing = pair_models(origin, model, tensors_only)
            found, matching_keys = _against(pairing, imatrix, threads, progress)
        situation = Situation(
            os.fspath(path),
            None if source is None else os.fspath(source),
            len(model.tensors),
            lacks_imatrix=imatrix is None and claims_imatrix(model),
        )
        report = _verdict(
            model,
            found,
            situation,
            exact=require_exact,
            ggml=require_ggml,
            runnable=require_runnable,
        )
        for file in [*model.inputs, *model.files, *(origin.inputs if origin else ())]:
            file.require_unchanged()
        return replace(report, matching_keys=matching_keys)

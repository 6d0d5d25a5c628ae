"""`verify_model`: a model's structure and values and, given its source, its errors and metadata."""

import os
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from q8codec.codec.checking import BLOCKS_TO_KEEP
from q8codec.errors import DamagedFileError, DataError
from q8codec.files.gguf.ggml_rules import loading_objections, running_objections
from q8codec.files.gguf.schema import IMATRIX_PREFIX
from q8codec.files.opening import open_model
from q8codec.files.source import Source
from q8codec.files.walk import Progress, walk
from q8codec.models.raw import is_a_container
from q8codec.phrases import some_of
from q8codec.storage.folders import LocalFolder
from q8codec.storage.identify import Format
from q8codec.storage.stores import InputFile, PathLike
from q8codec.verify import tensors
from q8codec.verify.bare import as_bare_blocks
from q8codec.verify.contradictions import contradictions
from q8codec.verify.holes import find_zeros, trailing_notes
from q8codec.verify.keys import judge_keys
from q8codec.verify.pairing import pair_models
from q8codec.verify.report import TensorReport, VerifyReport
from q8codec.verify.sources import open_source

NOT_GGUF = "bare blocks are not a GGUF file"
_BLOCKS_TO_KEEP_IN_ALL = 16_384
_NAMES_LISTED = 8
_SOUND_BUT_INEXACT = ("within bound", "above floor", "close")


@dataclass
class _Findings:
    tensors: list[TensorReport] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # other than those of `tensors`
    notes: list[str] = field(default_factory=list)
    matching_keys: int | None = None


def _reports(
    planned: list[tensors.Verification[Any] | TensorReport],
    threads: int | None,
    progress: Progress | None,
) -> list[TensorReport]:
    walk([each for each in planned if not isinstance(each, TensorReport)], threads, progress)
    return [each if isinstance(each, TensorReport) else each.report() for each in planned]


def _alone(model: Source, threads: int | None, progress: Progress | None) -> _Findings:
    planned = {name: tensors.alone(tensor) for name, tensor in model.tensors.items()}
    found, all_zero = _Findings(_reports(list(planned.values()), threads, progress)), []
    for header in model.headers:
        in_file = (planned[tensor.name] for tensor in header.tensors)
        probes = [at for each in in_file if isinstance(each, tensors.Finite) for at in each.probes]
        if probes:
            zeros = find_zeros(header, probes)
            found.failures += zeros.holes
            found.notes += zeros.long_runs
            all_zero += zeros.tensors
    found.notes += [f"tensor {name!r} is all zeros" for name in all_zero]
    return found


def _against(
    model: Source, source: Source, threads: int | None, progress: Progress | None
) -> _Findings:
    pairing = pair_models(source, model)
    old, new = pairing.expected, pairing.actual
    if old.tensors and not pairing.shared:
        raise DataError(
            f"{model.place} and {source.place} share no tensor name; if a converter renamed"
            " them, give its unquantized GGUF as the source, or the folder with config.json"
        )
    keys = judge_keys(pairing)
    weighted = any(key.startswith(IMATRIX_PREFIX) for key in new.metadata)
    keep = min(BLOCKS_TO_KEEP, _BLOCKS_TO_KEEP_IN_ALL // max(len(new.tensors), 1))

    def plan(name: str) -> tensors.Verification[Any] | TensorReport:
        tensor, origin = new.tensors[name], old.tensors.get(name)
        if origin is None:
            return tensors.report_on(tensor, "failed", "the source has no tensor of this name")
        if not pairing.shapes_agree(name):
            detail = f"the shape is {tensor.shape}, the source's {origin.shape}"
            return tensors.report_on(tensor, "failed", detail)
        tolerance = pairing.tolerances.get(name, 0)
        return tensors.against(
            tensor, origin, tolerance=tolerance, weighted=weighted, blocks_to_keep=keep
        )

    found = _Findings(
        _reports(list(map(plan, new.tensors)), threads, progress), notes=pairing.notes
    )
    found.failures += [f"tensor {name!r} of the source is missing" for name in pairing.removed]
    found.failures += keys.failures
    found.notes += keys.notes
    found.matching_keys = keys.matching
    return found


def _verdict(
    model: Source, found: _Findings, *, has_source: bool, exact: bool, ggml: bool
) -> VerifyReport:
    failed = [each for each in found.tensors if each.status in ("failed", "unchecked")]
    failures = [f"tensor {each.name!r}: {each.detail}" for each in failed] + found.failures
    failures += contradictions(model)
    inexact = [each.name for each in found.tensors if each.status in _SOUND_BUT_INEXACT]
    is_exact = not (failures or inexact) if has_source else None
    if exact and inexact:
        failures.append(
            f"exactness is required, but neither exact nor equal: {some_of(inexact, _NAMES_LISTED)}"
        )
    is_gguf = model.format == Format.GGUF
    objections = loading_objections(model) if is_gguf else [NOT_GGUF]
    if ggml:
        failures += [f"ggml is required to load it, but would not: {why}" for why in objections]
    return VerifyReport(
        ok=not failures,
        failures=failures,
        exact=is_exact,
        ggml_loads=not objections,
        ggml_objections=objections,
        tensors=found.tensors,
        llama_cpp_objections=running_objections(model) if is_gguf else [],
        matching_keys=found.matching_keys,
        notes=found.notes + trailing_notes(model.headers),
    )


def _open(
    path: PathLike, source: PathLike | None, base: PathLike | None, stack: ExitStack
) -> tuple[Source, Source | None]:
    """The model and its source. The source may be a long download, so a damaged model has none."""
    origin = None
    if source is not None and os.path.isfile(path):
        file = stack.enter_context(closing(InputFile(path)))
        if not is_a_container(file):
            origin = stack.enter_context(open_source(source, base))
            if origin.format == Format.NPY:
                return as_bare_blocks(file, origin), origin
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
    require_exact: bool = False,
    require_ggml: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> VerifyReport:
    """Prove a GGUF model sound, or say where it is not.

    Without a source, this checks the structure, that every value is finite, and that the file has
    no holes. With one, it holds every tensor and the metadata against the source. Damage to the
    model is reported, and only what stops the check itself is raised.

    Args:
        path: A GGUF file or any of its shards, a folder or an `hf://` address. With an npy file as
            the source, it can also be a file of bare Q8_0 blocks.
        source: What the model was made from: a GGUF, safetensors, npz or npy file, or a Hugging
            Face model in a folder or at an `hf://` address. A LoRA adapter is merged into its base.
        base: The model that such an adapter was trained on, in place of the one that it names.
        require_exact: Also fail unless every tensor is "exact" or "equal". It needs a source.
        require_ggml: Also fail unless llama.cpp's loader would read the container.
        threads: The number of threads. By default, up to 8.
        progress: Called as `progress(done, total)` with counts of the model's bytes.

    Returns:
        A report, which is true if nothing failed and nothing was left unchecked.

    Raises:
        FileError: A file cannot be found or read, or changed meanwhile, or the source is damaged.
        DataError: The two share no tensor name, or the source is quantized in a scheme that
            q8codec does not read, or an argument cannot be used.

    Example:
        >>> model, source = "fixtures/models/tiny-q8.gguf", "fixtures/models/tiny-f16.gguf"
        >>> report = q8codec.verify_model(model, source)
        >>> report.ok, report.exact, report.tensors[0].status
        (True, True, 'exact')
    """
    if require_exact and source is None:
        raise DataError("require_exact needs a source")
    if base is not None and source is None:
        raise DataError("--base (in Python, base=) needs an adapter as the source")
    with ExitStack() as stack:
        model, origin = _open(path, source, base, stack)
        if model.faults:
            return VerifyReport(False, model.faults, exact=None if source is None else False)
        if source is None or origin is None:
            found = _alone(model, threads, progress)
        else:
            found = _against(model, origin, threads, progress)
        for file in [*model.inputs, *model.files, *(origin.inputs if origin else ())]:
            file.require_unchanged()
        return _verdict(
            model, found, has_source=origin is not None, exact=require_exact, ggml=require_ggml
        )

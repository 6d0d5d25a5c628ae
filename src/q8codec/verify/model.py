"""`verify_model`: a model's structure and values and, given its source, its errors and metadata."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from pathlib import Path

from q8codec.errors import DamagedFileError, DataError, Q8Error
from q8codec.files.opening import open_model
from q8codec.files.source import Source
from q8codec.files.types import block_type
from q8codec.files.walk import Progress
from q8codec.llama_cpp.objections import mistyped_tensors, type_objections
from q8codec.llama_cpp.tensors import runs_as
from q8codec.models.raw import is_a_container
from q8codec.storage.folders import LocalFolder
from q8codec.storage.identify import Format
from q8codec.storage.locating import locate
from q8codec.storage.stores import LocalFile, PathLike
from q8codec.verify.balanced import as_balanced
from q8codec.verify.bare import as_bare_blocks
from q8codec.verify.conclusion import conclude
from q8codec.verify.keys.verdict import KeyVerdict, judge_keys
from q8codec.verify.pairing import Pairing, pair_models
from q8codec.verify.report import VerifyReport, failures_of
from q8codec.verify.request import Request
from q8codec.verify.sources import Form, form_of, open_source
from q8codec.verify.tensors import findings
from q8codec.verify.tensors.alone import alone
from q8codec.verify.tensors.causes import Situation, recorded_imatrix
from q8codec.verify.together import Walks, read_once, walk_together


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


def _open(
    path: PathLike, request: Request, origin_as: Callable[[Form], Source], stack: ExitStack
) -> Source:
    """A model that is too damaged to open is one with a fault and nothing else."""
    if request.source is not None and os.path.isfile(path):
        file = stack.enter_context(closing(LocalFile(path)))
        if not is_a_container(file) and (origin := origin_as("merged")).format == Format.NPY:
            return as_bare_blocks(file, origin, block_type(request.type or "Q8_0"))
    if request.type is not None:
        raise DataError("a type is only for bare blocks, with an npy file as their source")
    try:
        return stack.enter_context(
            open_model(path, Format.GGUF, allow_faults=True, remote=request.remote)
        )
    except DamagedFileError as error:
        return Source(LocalFolder(Path()), os.fspath(path), faults=[str(error)])


def _verify(
    path: str, model: Source, origin: Source | None, request: Request
) -> Walks[VerifyReport]:
    if model.faults:
        faults = failures_of("damage", model.faults)
        return VerifyReport(
            path, faults, exact=None if request.source is None else False, summary=faults
        )
    keys, spoiled = KeyVerdict([], [], None), []
    if origin is None:
        found = yield from alone(model)
    else:
        pairing = pair_models(origin, model, request.tensors_only)
        if origin.tensors and not pairing.shared:
            raise DataError(
                f"{model.place} and {origin.place} share no tensor name; if a converter renamed"
                " them, give its unquantized GGUF as the source, or the folder with config.json"
            )
        pairing = as_balanced(pairing, request.imatrix)
        keys = judge_keys(pairing)  # first, as it may show that there can be no verdict
        spoiled = _spoiled_types(pairing)
        found = yield from findings.against(pairing, request)
        found.notes += [*pairing.notes, *keys.notes]
    situation = Situation(path, len(model.tensors), recorded_imatrix(model), request)
    of_keys = failures_of("unrunnable", spoiled) + failures_of("key", keys.failures)
    report = conclude(model, request, situation, found, of_keys)
    for file in [*model.inputs, *model.files, *(origin.inputs if origin else ())]:
        file.require_unchanged()
    return replace(report, matching_keys=keys.matching)


def _or_error(walks: Walks[VerifyReport]) -> Walks[VerifyReport | Q8Error]:
    try:
        return (yield from walks)
    except Q8Error as error:
        return error


def verify_each(
    paths: Sequence[PathLike], request: Request, threads: int | None, progress: Progress | None
) -> list[VerifyReport | Q8Error]:
    """For each model, its report or the error that stopped it. Errors of the source are raised."""
    names = [os.fspath(path) for path in paths]
    with ExitStack() as stack:

        @cache
        def origin_as(form: Form) -> Source:
            assert request.source is not None
            location = locate(request.source, remote=request.remote)
            origin = stack.enter_context(open_source(location, request.base, form))
            return read_once(origin) if len(paths) > 1 else origin

        outcomes: dict[str, VerifyReport | Q8Error] = {}
        first_with: dict[object, str] = {}  # a pattern in a shell names every shard of a model
        stands_for, walks = {}, {}
        for path in names:
            stands_for[path] = path
            try:
                model = _open(path, request, origin_as, stack)
            except Q8Error as error:
                outcomes[path] = error
                continue
            files = frozenset(file.path for file in model.files) or path
            stands_for[path] = first_with.setdefault(files, path)
            if stands_for[path] not in walks:
                # The source may be a long download, so a damaged model goes without.
                has_source = request.source is not None and not model.faults
                origin = origin_as(form_of(model)) if has_source else None
                walks[path] = _or_error(_verify(path, model, origin, request))
        outcomes |= zip(walks, walk_together(list(walks.values()), threads, progress), strict=True)
    found = [(path, outcomes[stands_for[path]]) for path in names]
    return [each if isinstance(each, Q8Error) else replace(each, path=path) for path, each in found]


def verify_model(
    path: PathLike,
    source: PathLike | None = None,
    *,
    base: PathLike | None = None,
    type: str | None = None,
    imatrix: PathLike | None = None,
    unknown_imatrix: bool = False,
    tensors_only: bool = False,
    require_exact: bool = False,
    require_ggml: bool = False,
    require_runnable: bool = False,
    remote: bool = False,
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
        imatrix: The importance matrix that the model was quantized with. Without it, there is no
            verdict on a model that records one, unless it is Q8_0. It needs a source.
        unknown_imatrix: In its place, ask for less: a quantized tensor need only be "plausible".
        tensors_only: Do not compare the metadata with the source's. It needs a source.
        require_exact: Also fail unless every tensor is "exact" or "equal". It needs a source.
        require_ggml: Also fail unless llama.cpp's loader would read the container.
        require_runnable: Also fail on anything that is known to stop llama.cpp from running the
            model, such as a missing architecture or tokenizer.
        remote: Read weights on Hugging Face by ranges, and leave none in the cache.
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
    request = Request(
        source=source,
        base=base,
        type=type,
        imatrix=imatrix,
        unknown_imatrix=unknown_imatrix,
        tensors_only=tensors_only,
        require_exact=require_exact,
        require_ggml=require_ggml,
        require_runnable=require_runnable,
        remote=remote,
    )
    (outcome,) = verify_each([path], request, threads, progress)
    if isinstance(outcome, Q8Error):
        raise outcome
    return outcome

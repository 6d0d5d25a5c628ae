"""`quantize_model`: any source to a Q8_0 GGUF, with the bytes that llama-quantize writes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from q8codec.codec.packer import packer_for
from q8codec.errors import DataError
from q8codec.files.gguf.schema import ARCHITECTURE_KEY
from q8codec.files.gguf.writer import gguf_layout, gguf_type_for
from q8codec.files.model import StoredModel, matching
from q8codec.files.sources import open_unquantized
from q8codec.files.types import Q8_0
from q8codec.formats.encoder import Method
from q8codec.models.destination import gguf_path, require_whole_name
from q8codec.models.fp8 import apply_scales
from q8codec.models.importance import EMBEDDING, open_weighing
from q8codec.models.left_out import left_out_notes
from q8codec.models.plan import PlannedFile, PlannedTensor
from q8codec.models.selection import (
    ALREADY_QUANTIZED,
    NAME_LEFT_ALONE,
    NAME_NOT_WEIGHT,
    Selection,
    file_order,
)
from q8codec.models.stamp import stamped_metadata
from q8codec.models.streamer import Progress, write_files
from q8codec.models.summary import Summary, summarise
from q8codec.models.write import loading_notes, shard_files
from q8codec.storage.identify import Format
from q8codec.storage.stores import PathLike

_PACK_BY_NAME = "; --pack PATTERN (in Python, pack=) packs tensors whatever their names"
_ADVICE = {
    NAME_NOT_WEIGHT: _PACK_BY_NAME,
    NAME_LEFT_ALONE: _PACK_BY_NAME,
    ALREADY_QUANTIZED: "; --allow-requantize (in Python, allow_requantize=True) packs it anew",
}
_NEEDS_CONVERTER = (
    "tensors keep their names and no architecture is set: to run a language model, llama.cpp"
    " needs the names and tokenizer that `q8 convert` writes"
)


def _require_llama_names(model: StoredModel) -> None:
    if model.format == Format.SAFETENSORS and EMBEDDING not in model.tensors:
        raise DataError(
            "an importance matrix has llama.cpp's names for tensors, and this model has others;"
            " `q8 convert --imatrix` (in Python, convert_model) renames them"
        )


def _named(model: StoredModel, patterns: Sequence[str]) -> set[str]:
    # Plain arrays are seldom named as a network's weights are.
    any_name = model.format == Format.NPY or (
        model.format == Format.NPZ and not any(name.endswith("weight") for name in model.tensors)
    )
    return model.tensors.matching(patterns) | (set(model.tensors) if any_name else set())


def _largest_kept(tensors: Iterable[PlannedTensor]) -> PlannedTensor | None:
    kept = (tensor for tensor in tensors if tensor.type != Q8_0)
    return max(kept, key=lambda tensor: tensor.source.size, default=None)


def _why_kept(tensor: PlannedTensor) -> str:
    advice = _ADVICE.get(tensor.kept or "", "")
    return f"{tensor.source.place}, of {tensor.source.type}, is kept: {tensor.kept}{advice}"


def _require_packing(planned: dict[str, PlannedTensor], patterns: Sequence[str]) -> None:
    """Refuse a plan, or a pattern to pack, that would give no Q8_0."""
    for pattern in patterns:
        chosen = [planned[name] for name in sorted(matching(pattern, planned, "tensor"))]
        if all(tensor.type != Q8_0 for tensor in chosen):
            raise DataError(f"the pattern {pattern!r} would pack nothing: {_why_kept(chosen[0])}")
    if all(tensor.type != Q8_0 for tensor in planned.values()):
        largest = _largest_kept(planned.values())
        reason = f"the largest, {_why_kept(largest)}" if largest else "the source has no tensors"
        raise DataError(f"no tensor would be Q8_0: {reason}")


def _notes(
    model: StoredModel, tensors: Sequence[PlannedTensor], metadata: dict[str, Any]
) -> Iterator[str]:
    yield from loading_notes(tensors, metadata)
    if model.big_endian:
        yield "the file is big-endian, as its source is"
    if model.format == Format.SAFETENSORS:
        yield _NEEDS_CONVERTER
    packed = sum(tensor.source.size for tensor in tensors if tensor.type == Q8_0)
    total = sum(tensor.source.size for tensor in tensors)
    if 2 * packed < total and (largest := _largest_kept(tensors)):
        yield f"only {packed / total:.0%} of the values are Q8_0: {_why_kept(largest)}"


def _keeping_split(
    model: StoredModel, path: Path, planned: dict[str, PlannedTensor], metadata: dict[str, Any]
) -> list[PlannedFile]:
    shards = [[planned[tensor.name] for tensor in header.tensors] for header in model.headers]
    return shard_files(path, shards, metadata, model.big_endian)


def quantize_model(
    source: PathLike,
    dest: PathLike,
    *,
    method: Method | None = None,
    imatrix: PathLike | None = None,
    keep: str | Iterable[str] = (),
    pack: str | Iterable[str] = (),
    allow_requantize: bool = False,
    keep_split: bool = False,
    leave_output_tensor: bool = False,
    dry_run: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Summary:
    """Quantize a model to a Q8_0 GGUF with llama-quantize's bytes, in constant memory.

    Tensors keep their names. To run a Hugging Face model in llama.cpp, use `convert_model`.

    Args:
        source: GGUF, safetensors, npy or npz, as a file, a folder or an `hf://` address.
        dest: The file to write.
        method: "reference", the default, gives llama.cpp's bytes, and "refined" gives less error.
        imatrix: A file from llama-imatrix, GGUF or .dat. Its importances weight the refined
            method, which keeps the model's predictions closer to the source's.
        keep: Shell patterns of tensors to leave in their type. They outrank `pack`.
        pack: Shell patterns of tensors to pack although llama.cpp would leave their names alone.
        allow_requantize: Also pack tensors of other quantized types. Their error stays in them.
        keep_split: Write one shard for each shard of a GGUF source.
        leave_output_tensor: Leave `output.weight` in its type.
        dry_run: Make the plan and its summary, and write nothing.
        force: Replace files that exist.
        threads: The number of threads. By default, up to 8.
        progress: Called with the bytes read so far and in all. What it raises stops the work.

    Returns:
        A `Summary`, which gives the reason for each tensor that was not packed.

    Raises:
        DataError: A value is not finite or is too large, a pattern matches nothing, no tensor
            would be Q8_0, or `imatrix` is for another model.
        FileError: The source cannot be read, or `dest` cannot be written.

    Example:
        >>> q8codec.quantize_model("fixtures/models/tiny-f16.gguf", "q8.gguf", keep="output.*")
        <Summary of q8.gguf: 122,496 bytes; tensors: 13 Q8_0, 5 F32, 1 F16>
    """
    method = packer_for("Q8_0", method, imatrix is not None).encoder.method
    path, patterns = gguf_path(dest), [pack] if isinstance(pack, str) else list(pack)
    with open_unquantized(source) as model, ExitStack() as stack:
        if keep_split and not model.headers:
            raise DataError(f"only a GGUF model's split can be kept, and this is {model.format}")
        if imatrix is not None:
            _require_llama_names(model)
        model.tensors, left_out = apply_scales(model)
        selection = Selection(
            model.metadata.get(ARCHITECTURE_KEY),
            model.tensors.matching(keep) | ({"output.weight"} if leave_output_tensor else set()),
            _named(model, patterns),
            requantize=allow_requantize,
        )
        planned = {}
        for tensor in sorted(model.tensors.values(), key=file_order):
            kept = selection.reason_to_keep(tensor)
            kind = gguf_type_for(tensor) if kept else Q8_0
            planned[tensor.name] = PlannedTensor(
                tensor.name, kind, tensor, kept, method, finite_only=True
            )
        _require_packing(planned, patterns)
        tensors = list(planned.values())
        weighing = stack.enter_context(open_weighing(imatrix, tensors))
        metadata = weighing.stamped(stamped_metadata(model, tensors))
        inputs = [*model.files, *weighing.files]
        if keep_split:
            files = _keeping_split(model, path, planned, metadata)
        else:
            files = [PlannedFile(path, tensors, gguf_layout(tensors, metadata, model.big_endian))]
        require_whole_name(files, inputs)
        write_files(files, inputs, force=force, dry_run=dry_run, threads=threads, progress=progress)
        notes = [*left_out_notes(left_out), *weighing.notes, *_notes(model, tensors, metadata)]
        return summarise(files, model.files, notes)

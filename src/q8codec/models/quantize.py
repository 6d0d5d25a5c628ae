"""`quantize_model`: any source to a Q8_0 GGUF, with the bytes that llama-quantize writes."""

from collections.abc import Iterable

from q8codec.codec.runs import Method, require_method
from q8codec.errors import DataError
from q8codec.files.gguf.writer import gguf_layout, gguf_type_for
from q8codec.files.model import StoredModel
from q8codec.files.safetensors import MINIFLOATS
from q8codec.files.sources import open_unquantized
from q8codec.files.types import Q8_0
from q8codec.models.ggml_rules import content_objections
from q8codec.models.plan import PlannedFile, PlannedTensor
from q8codec.models.selection import Selection, file_order
from q8codec.models.stamp import stamped_metadata
from q8codec.models.streamer import Progress, write_files
from q8codec.models.summary import Summary, summarise
from q8codec.models.write import gguf_path, shard_files
from q8codec.storage.identify import Format
from q8codec.storage.stores import PathLike

_NEEDS_CONVERTER = (
    "tensors keep their names and no architecture is set: to run a language model, llama.cpp"
    " needs the names and tokenizer that its own convert_hf_to_gguf.py writes"
)


def _refuse_minifloats(model: StoredModel) -> None:
    for tensor in model.tensors.values():
        if tensor.type in MINIFLOATS and tensor.type.id is None:
            stem = tensor.name.removesuffix("weight")
            scales = [name for name in model.tensors if name.startswith(stem) and "scale" in name]
            companion = f" ({scales[0]!r})" if scales else ""
            raise DataError(
                f"{tensor.place} is {tensor.type}: FP8 and narrower weights mean nothing without"
                f" their scales{companion}, which q8codec does not apply; start from BF16 weights"
            )


def _selection(
    model: StoredModel, keep: str | Iterable[str], leave_output_tensor: bool
) -> Selection:
    kept = model.tensors.matching(keep) | ({"output.weight"} if leave_output_tensor else set())
    # Plain arrays are seldom named as a network's weights are.
    any_name = model.format == Format.NPY or (
        model.format == Format.NPZ and not any(name.endswith("weight") for name in model.tensors)
    )
    return Selection(model.metadata.get("general.architecture"), kept, any_name=any_name)


def quantize_model(
    source: PathLike,
    dest: PathLike,
    *,
    method: Method = "reference",
    keep: str | Iterable[str] = (),
    keep_split: bool = False,
    leave_output_tensor: bool = False,
    dry_run: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Summary:
    """Quantize GGUF, safetensors, npy or npz to a Q8_0 GGUF, in constant memory.

    `keep` holds shell-style patterns of tensors to leave in their type. An existing `dest` needs
    `force`. `progress(done, total)` is called with counts of source bytes.
    """
    require_method(method)
    path = gguf_path(dest)
    with open_unquantized(source) as model:
        _refuse_minifloats(model)
        selection = _selection(model, keep, leave_output_tensor)
        planned = {}
        for tensor in sorted(model.tensors.values(), key=file_order):
            kept = selection.reason_to_keep(tensor)
            kind = gguf_type_for(tensor) if kept else Q8_0
            planned[tensor.name] = PlannedTensor(tensor.name, kind, tensor, kept, method, True)
        tensors, metadata = list(planned.values()), stamped_metadata(model, Q8_0)
        if not keep_split:
            files = [PlannedFile(path, tensors, gguf_layout(tensors, metadata, model.big_endian))]
        elif model.headers:
            shards = [[planned[t.name] for t in header.tensors] for header in model.headers]
            files = shard_files(path, shards, metadata, model.big_endian)
        else:
            raise DataError(f"only a GGUF model's split can be kept, and this is {model.format}")
        write_files(
            files, model.files, force=force, dry_run=dry_run, threads=threads, progress=progress
        )

        objections = content_objections(model.tensors.values(), metadata)
        notes = [f"stock ggml will not load this file: {reason}" for reason in objections]
        if model.big_endian:
            notes.append("the file is big-endian, as its source is")
        if model.format == Format.SAFETENSORS:
            notes.append(_NEEDS_CONVERTER)
        return summarise(files, model.files, notes)

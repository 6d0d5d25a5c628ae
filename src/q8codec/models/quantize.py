"""`quantize_model`: any source to a Q8_0 GGUF, with the bytes that llama-quantize writes."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from q8codec.codec.runs import Method, require_method
from q8codec.errors import DataError
from q8codec.files.gguf.schema import SPLIT_KEYS, shard_name
from q8codec.files.gguf.writer import gguf_layout, gguf_type_for
from q8codec.files.identify import Format
from q8codec.files.model import StoredModel
from q8codec.files.safetensors import MINIFLOATS
from q8codec.files.sources import open_model
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import Q8_0
from q8codec.models.ggml_rules import content_objections
from q8codec.models.selection import Selection, file_order
from q8codec.models.stamp import stamped_metadata
from q8codec.models.streamer import Conversion, Progress, write_files
from q8codec.models.summary import Summary, summarise
from q8codec.storage.atomic import output_path, require_replaceable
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


def _shards(
    model: StoredModel, dest: Path, metadata: dict[str, Any]
) -> Iterator[tuple[Path, list[StoredTensor], dict[str, Any]]]:
    if not model.headers:
        raise DataError(f"only a GGUF model's split can be kept, and this is {model.format}")
    count = len(model.headers)
    for number, header in enumerate(model.headers):
        split = np.uint16(number), np.uint16(count), np.int32(len(model.tensors))
        keys = dict(zip(SPLIT_KEYS, split, strict=True)) if count > 1 else {}
        path = dest.parent / shard_name(dest.name.removesuffix(".gguf"), number, count)
        yield path, header.tensors, keys if number else metadata | keys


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
    dest = output_path(dest)
    if dest.suffix.lower() == ".safetensors":
        raise DataError(f"safetensors cannot hold Q8_0, so {dest} would be GGUF; name it .gguf")
    with open_model(source) as model:
        _refuse_minifloats(model)
        selection = _selection(model, keep, leave_output_tensor)
        kept = {name: selection.reason_to_keep(tensor) for name, tensor in model.tensors.items()}
        metadata = stamped_metadata(model, Q8_0)

        def conversion(tensor: StoredTensor) -> Conversion:
            kind = gguf_type_for(tensor) if kept[tensor.name] else Q8_0
            return Conversion(tensor, kind, method, finite_only=True)

        whole = dest, sorted(model.tensors.values(), key=file_order), metadata
        layouts = [
            gguf_layout(path, list(map(conversion, tensors)), keys, model.big_endian)
            for path, tensors, keys in (_shards(model, dest, metadata) if keep_split else [whole])
        ]
        if dry_run:
            for layout in layouts:
                require_replaceable(layout.path, model.files, force)
        else:
            write_files(layouts, model.files, force=force, threads=threads, progress=progress)

        objections = content_objections(model.tensors.values(), metadata)
        notes = [f"stock ggml will not load this file: {reason}" for reason in objections]
        if model.big_endian:
            notes.append("the file is big-endian, as its source is")
        if model.format == Format.SAFETENSORS:
            notes.append(_NEEDS_CONVERTER)
        return summarise(model, layouts, kept, notes)

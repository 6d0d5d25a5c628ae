"""`convert_model`: a Hugging Face model to a GGUF file that llama.cpp runs."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from q8codec.codec.packer import packer_for
from q8codec.convert.config import Config
from q8codec.convert.families.common import is_headless
from q8codec.convert.family import Family
from q8codec.convert.metadata import (
    hyperparameters,
    sampling_defaults,
    shortened_context,
)
from q8codec.convert.source import read_source, refuse_adapter
from q8codec.convert.tensors import rename_tensors
from q8codec.errors import DataError
from q8codec.files.gguf.schema import ARCHITECTURE_KEY
from q8codec.files.model import StoredModel, Tensors
from q8codec.files.sources import open_unquantized
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import BF16, F16, F32, Q8_0, TensorType
from q8codec.formats.encoder import Method
from q8codec.models.destination import gguf_path
from q8codec.models.importance import open_weighing
from q8codec.models.left_out import left_out_notes
from q8codec.models.plan import PlannedTensor
from q8codec.models.stamp import stamped_metadata
from q8codec.models.streamer import Progress
from q8codec.models.summary import Summary
from q8codec.models.write import write_gguf_plan
from q8codec.storage.identify import Format
from q8codec.storage.stores import PathLike

_TYPES = {"q8_0": Q8_0, "bf16": BF16, "f16": F16, "f32": F32}
# Matrices that llama.cpp's converter stores as F32: routers, convolutions and added embeddings.
_ALWAYS_F32 = re.compile(r"(ffn_gate_inp(_shexp)?|ssm_conv1d|position_embd|token_types)\.weight$")


def _storage(
    name: str, tensor: StoredTensor, kind: TensorType, keep: bool
) -> tuple[TensorType, str | None]:
    """A tensor's type and, if that is not `kind`, the reason."""
    if len(tensor.shape) < 2 or _ALWAYS_F32.search(name):
        return F32, None if kind == F32 else "llama.cpp needs F32"
    if keep:
        return tensor.type if tensor.type in (BF16, F16) else F32, "asked to keep"
    if tensor.shape[-1] % kind.block_values:
        return F16, f"rows are not a multiple of {kind.block_values}"
    return kind, None


def _matching(tensors: Mapping[str, StoredTensor], patterns: str | Iterable[str]) -> set[str]:
    """The GGUF names of the tensors whose GGUF name or source's name matches."""
    found = Tensors({**tensors, **{t.name: t for t in tensors.values()}}).matching(patterns)
    return {name for name, tensor in tensors.items() if name in found or tensor.name in found}


def _notes(family: Family, config: Config, keys: Mapping[str, Any]) -> Iterator[str]:
    if window := shortened_context(family, config):
        yield (
            f"the context length is {window:,}, not {config.count('max_position_embeddings'):,}:"
            " past that the model slides a window, and llama.cpp does not for this family"
        )
    if config.get("auto_map"):
        yield (
            "config.json names code of the model's own (auto_map), which was not read: the file"
            f" computes what transformers' built-in {config.get('model_type')} model does"
        )
    prefix = family.architecture
    is_encoder = keys.get(f"{prefix}.attention.causal") is False
    if (is_encoder or is_headless(config)) and f"{prefix}.pooling_type" not in keys:
        yield (
            "this is a model for embeddings, not for generating text, and it names no pooling:"
            " give llama.cpp one, such as --pooling mean"
        )


def convert_model(
    source: PathLike,
    dest: PathLike,
    *,
    dtype: Literal["q8_0", "bf16", "f16", "f32"] = "q8_0",
    method: Method | None = None,
    imatrix: PathLike | None = None,
    keep: str | Iterable[str] = (),
    split_size: int | str | None = None,
    dry_run: bool = False,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Summary:
    """Convert a Hugging Face model to a GGUF file that llama.cpp runs, in constant memory.

    None of the model's code is run. docs/convert.md lists the families.

    Args:
        source: A folder as transformers saves it, with safetensors weights, or `hf://owner/name`.
        dest: The file to write. It appears only when it is complete.
        dtype: The type of the matrices. The last three give what llama-quantize takes.
        method: "reference", the default, gives llama.cpp's bytes, and "refined" gives less error.
        imatrix: A file from llama-imatrix, whose importances weight the refined method.
        keep: Shell-style patterns of tensors to leave in their source's type. They match the
            names in the GGUF and those in the checkpoint.
        split_size: Write shards of at most this size, in bytes or as "45G".
        dry_run: Check and plan everything, but write nothing.
        force: Replace `dest` if it exists.
        threads: The number of threads; by default, up to 8.
        progress: Called with the bytes that have been read so far, and their total.

    Returns:
        What was written, with a note on anything that was left out.

    Raises:
        DataError: llama.cpp would not run the model as transformers does, or q8codec does not
            know its family, a setting or a tensor. Nothing has been written.
        FileError: A file is missing or damaged, or `dest` cannot be written.

    Example:
        >>> q8codec.convert_model("fixtures/convert/tiny-llama", "tiny.gguf")
        <Summary of tiny.gguf: ... bytes; tensors: 15 Q8_0, 6 F32>
    """
    method = packer_for("Q8_0", method, imatrix is not None).encoder.method
    if (kind := _TYPES.get(str(dtype).lower())) is None:
        raise DataError(f"dtype must be one of {', '.join(_TYPES)}, not {dtype!r}")
    if kind != Q8_0 and method != "reference":
        raise DataError(f"a method or an importance matrix is for q8_0 only, not for {dtype}")
    path = gguf_path(dest)

    # Whatever the small files can refuse is refused before the weights are downloaded.
    described = read_source(source)
    folder, family, config = described
    hyperparameters(family, config)
    general = {ARCHITECTURE_KEY: family.architecture, "general.type": "model"}
    general |= sampling_defaults(folder)
    tokenizer = described.tokenizer_keys()

    with open_unquantized(source) as model:
        if model.format != Format.SAFETENSORS:
            raise DataError(f"{source} is {model.format}, not safetensors; use `q8 quantize`")
        if any(".lora_A." in name for name in model.tensors):  # some trainers add a config.json
            refuse_adapter(source)
        tensors, config, left_out = rename_tensors(family, config, model)
        kept, planned = _matching(tensors, keep), []
        for name, tensor in tensors.items():
            stored_as, reason = _storage(name, tensor, kind, name in kept)
            planned.append(PlannedTensor(name, stored_as, tensor, reason, method, finite_only=True))
        keys = hyperparameters(family, config)
        stamp = stamped_metadata(StoredModel(), planned)  # without the checkpoint's own keys
        notes = [*left_out_notes(left_out), *_notes(family, config, keys)]
        with open_weighing(imatrix, planned) as weighing:
            return write_gguf_plan(
                path,
                planned,
                weighing.stamped(general | keys | tokenizer | stamp),
                inputs=[*model.files, *weighing.files],
                split_size=split_size,
                dry_run=dry_run,
                force=force,
                threads=threads,
                progress=progress,
                notes=notes + weighing.notes,
            )

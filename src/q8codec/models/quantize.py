"""`quantize_model`: any source to a quantized GGUF, with the bytes that llama-quantize writes."""

from collections.abc import Iterable
from typing import Unpack

from q8codec.errors import DataError
from q8codec.files.gguf.schema import EMBEDDING
from q8codec.files.opening import closing_on_error
from q8codec.files.source import Source, patterns
from q8codec.recipes.order import Options, Types, order_of
from q8codec.recipes.planning import write_order
from q8codec.storage.identify import Format
from q8codec.storage.locating import locate
from q8codec.storage.stores import PathLike
from q8codec.storage.weights import refuse_layers_apart
from q8codec.transforms.weights import open_weights
from q8codec.writing.summary import Summary

_NEEDS_CONVERTER = (
    "tensors keep their names and no architecture is set: to run a language model, llama.cpp"
    " needs the names and tokenizer that `q8 convert` writes"
)


def _require_llama_names(model: Source) -> None:
    if model.format == Format.SAFETENSORS and EMBEDDING not in model.tensors:
        raise DataError(
            "an importance matrix has llama.cpp's names for tensors, and this model has others;"
            " `q8 convert --imatrix` (in Python, convert_model) renames them"
        )


def _open(address: PathLike, remote: bool) -> Source:
    location = locate(address, remote=remote)
    with closing_on_error(location):
        if location.name is None and ".safetensors" in (name := location.model_name()):
            refuse_layers_apart(location.folder, name)
    model = open_weights(location)
    notes = ["the file is big-endian, as its source is"] if model.big_endian else []
    return model.changed(notes=[_NEEDS_CONVERTER] if model.format == Format.SAFETENSORS else notes)


def quantize_model(
    source: PathLike,
    dest: PathLike,
    *,
    type: Types = None,
    pack: str | Iterable[str] = (),
    allow_requantize: bool = False,
    keep_split: bool = False,
    leave_output_tensor: bool = False,
    **options: Unpack[Options],
) -> Summary:
    """Quantize a model to a GGUF with llama-quantize's bytes, in constant memory.

    Tensors keep their names. To run a Hugging Face model in llama.cpp, use `convert_model`.

    Args:
        source: GGUF, safetensors, npy or npz, as a file, a folder or an `hf://` address.
        dest: The file to write. `{FTYPE}` in it stands for the type, and `{ftype}` for the same
            in small letters.
        type: Q8_0, the default, or any other that llama-quantize takes, such as Q4_K_M, IQ2_M or
            BF16. Several, as a list or with commas between, are written in one pass, all or none.
        pack: Shell patterns of tensors to pack although llama.cpp would leave their names alone.
        allow_requantize: Also pack tensors of other quantized types. Their error stays in them.
        keep_split: Write one shard for each shard of a GGUF source.
        leave_output_tensor: Leave `output.weight` in its type.
        **options: Any of those below, which `convert_model` takes too.

    Keyword Args:
        method: "reference", the default, gives llama.cpp's bytes. "refined" gives Q8_0 tensors
            less error.
        imatrix: A file from llama-imatrix, GGUF or .dat, whose importances keep the model's
            predictions closer to the source's. For the type Q8_0 it selects the refined method.
        balance: Even out the model's large channels by `imatrix`, for less error in the same size.
            The tensors are then no longer llama-quantize's.
        keep: Shell patterns of tensors to leave in their type. They outrank `pack`.
        like: A GGUF of the same architecture and size, whose tensors' types are to be copied.
        pure: Give every matrix the mix's main type.
        output_tensor_type: The type of the output layer.
        token_embedding_type: The type of the embedding.
        tensor_types: Regular expressions, and a type for the tensors in whose names they are
            found. The first that matches decides.
        tensor_type_file: A text file with more of those, as words such as `attn_v=q8_0`.
        set: Metadata keys and their values, as for `edit_model`.
        set_file: Keys, and text files that hold their values, as for `edit_model`.
        override_kv: Keys as llama-quantize takes them, such as "general.name=str:Tiny".
        split_size: Write shards of at most this size, in bytes or as "45G".
        remote: Read weights on Hugging Face by ranges, and leave none in the cache.
        dry_run: Make the plan and its summary, and write nothing.
        force: Replace files that exist.
        threads: The number of threads. By default, up to 8, and every core where scales are
            searched, as for K-quants, IQ4, importances and the refined method.
        progress: Called with the bytes read so far and in all. What it raises stops the work.

    Returns:
        A `Summary`, which gives the reason for each tensor that was not packed.

    Raises:
        DataError: A value is not finite or is too large, a pattern matches nothing, the output
            would not be of `type`, or `imatrix` is for another model.
        FileError: The source cannot be read, or `dest` cannot be written.

    Example:
        >>> q8codec.quantize_model("fixtures/models/tiny-f16.gguf", "q8.gguf", keep="output.*")
        <Summary of q8.gguf: 122,496 bytes; tensors: 13 Q8_0, 5 F32, 1 F16>
    """
    order = order_of(
        source,
        dest,
        type,
        options,
        how="after the name (in Python, type=)",
        keep_split=keep_split,
        pack=patterns(pack),
        leave_output_tensor=leave_output_tensor,
        allow_requantize=allow_requantize,
    )
    with _open(source, order.remote) as model:
        if keep_split and not model.headers:
            raise DataError(f"only a GGUF model's split can be kept, and this is {model.format}")
        if options.get("imatrix") is not None:
            _require_llama_names(model)
        return write_order(model, order)

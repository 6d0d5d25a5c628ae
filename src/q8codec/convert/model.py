"""`convert_model`: a Hugging Face model to a GGUF file that llama.cpp runs."""

from collections.abc import Iterable, Mapping

from q8codec.convert.adapters.folder import with_base
from q8codec.convert.adapters.separate import open_separate, require_plain_file
from q8codec.convert.conversion import open_converted
from q8codec.files.source import patterns
from q8codec.files.walk import Progress
from q8codec.formats.encoder import Method
from q8codec.llama_cpp.mixes import mix_named
from q8codec.recipes.overrides import Overrides
from q8codec.recipes.planning import write_by_recipe
from q8codec.recipes.recipe import Recipe
from q8codec.storage.locating import locate
from q8codec.storage.stores import PathLike
from q8codec.transforms.keys import KeyChanges
from q8codec.writing.destination import Destination
from q8codec.writing.summary import Summary


def convert_model(
    source: PathLike,
    dest: PathLike,
    *,
    dtype: str = "q8_0",
    base: PathLike | None = None,
    as_adapter: bool = False,
    draft: bool = True,
    method: Method | None = None,
    imatrix: PathLike | None = None,
    keep: str | Iterable[str] = (),
    like: PathLike | None = None,
    pure: bool = False,
    output_tensor_type: str | None = None,
    token_embedding_type: str | None = None,
    tensor_types: Mapping[str, str] | None = None,
    tensor_type_file: PathLike | None = None,
    set: Mapping[str, object] | None = None,
    set_file: Mapping[str, PathLike] | None = None,
    override_kv: str | Iterable[str] = (),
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
            A LoRA adapter as PEFT saves it is merged into its base; see docs/adapters.md.
        dest: The file to write. It appears only when it is complete.
        dtype: The type of the matrices: q8_0, bf16, f16, f32, or a mix such as q4_k_m, as for
            `quantize_model`.
        base: The model that an adapter was trained on, in place of the one that it names.
        as_adapter: Do not merge an adapter, but write the small file for llama.cpp's --lora.
        draft: Keep Qwen3.5's layer for speculative decoding, which older llama.cpp cannot load.
        method: "reference", the default, gives llama.cpp's bytes, and "refined" gives less error.
        imatrix: A file from llama-imatrix, as for `quantize_model`.
        keep: Shell-style patterns of tensors to leave in their source's type. They match the
            names in the GGUF and those in the checkpoint.
        like: A GGUF of the same architecture and size, whose tensors' types are to be copied.
        pure: Give every matrix the mix's main type.
        output_tensor_type: The type of the output layer.
        token_embedding_type: The type of the embedding.
        tensor_types: Regular expressions and types, as for `quantize_model`.
        tensor_type_file: A text file with more of those.
        set: Metadata keys and their values, as for `edit_model`.
        set_file: Keys, and text files that hold their values, as for `edit_model`.
        override_kv: Keys as llama-quantize takes them, such as "general.name=str:Tiny".
        split_size: Write shards of at most this size, in bytes or as "45G".
        dry_run: Check and plan everything, but write nothing.
        force: Replace `dest` if it exists.
        threads: The number of threads, as for `quantize_model`.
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
    destination = Destination(dest, split_size, dry_run, force, threads, progress)
    destination.require_gguf_name()
    overrides = Overrides.of(
        output_tensor_type, token_embedding_type, tensor_types, tensor_type_file, like
    )
    keys = KeyChanges(set, set_file, overrides=patterns(override_kv))
    recipe = Recipe(
        mix_named(dtype),
        method=method,
        imatrix=imatrix,
        keep=patterns(keep),
        pure=pure,
        overrides=overrides,
    )
    if as_adapter:
        require_plain_file(recipe, destination)
    location = with_base(locate(source), base)
    with open_separate(location) if as_adapter else open_converted(location, draft=draft) as model:
        return write_by_recipe(model, recipe, keys, destination)

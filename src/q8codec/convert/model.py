"""`convert_model`: a Hugging Face model to a GGUF file that llama.cpp runs."""

from typing import Unpack

from q8codec.convert.adapters.folder import with_base
from q8codec.convert.adapters.separate import open_separate, require_plain_file
from q8codec.convert.conversion import open_converted
from q8codec.errors import DataError
from q8codec.recipes.order import Options, Types, order_of
from q8codec.recipes.planning import write_order
from q8codec.recipes.recipe import COPY
from q8codec.storage.locating import locate
from q8codec.storage.stores import PathLike
from q8codec.writing.summary import Summary


def convert_model(
    source: PathLike,
    dest: PathLike,
    *,
    dtype: Types = None,
    base: PathLike | None = None,
    as_adapter: bool = False,
    draft: bool = True,
    **options: Unpack[Options],
) -> Summary:
    """Convert a Hugging Face model to a GGUF file that llama.cpp runs, in constant memory.

    None of the model's code is run. docs/convert.md lists the families.

    Args:
        source: A folder as transformers saves it, with safetensors weights, or `hf://owner/name`.
            A LoRA adapter as PEFT saves it is merged into its base; see docs/adapters.md.
        dest: The file to write. It appears only when it is complete.
        dtype: The type of the matrices: q8_0, the default, bf16, f16, f32, or a mix such as
            q4_k_m. Several need `{FTYPE}` in `dest`, as for `quantize_model`.
        base: The model that an adapter was trained on, in place of the one that it names.
        as_adapter: Do not merge an adapter, but write the small file for llama.cpp's --lora.
        draft: Keep Qwen3.5's layer for speculative decoding, which older llama.cpp cannot load.
        **options: The keyword arguments that `quantize_model` lists, such as `imatrix`, `set`,
            `dry_run` and `force`. `keep` matches the checkpoint's names as well as the GGUF's.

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
    order = order_of(source, dest, dtype, options, how="as --dtype (in Python, dtype=)")
    for recipe, destination in order.outputs:
        if recipe.mix is COPY:
            raise DataError("COPY is for quantize. To convert without loss, give bf16, f16 or f32")
        if as_adapter:
            require_plain_file(recipe, destination)
    location = with_base(locate(source, remote=order.remote), base)
    with open_separate(location) if as_adapter else open_converted(location, draft=draft) as model:
        return write_order(model, order)

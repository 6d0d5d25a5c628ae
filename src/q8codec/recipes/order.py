"""What a caller of `quantize_model` or `convert_model` asks for, checked before any is done."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypedDict

from q8codec.files.source import patterns
from q8codec.files.walk import Progress
from q8codec.formats.encoder import Method
from q8codec.llama_cpp.mixes import mix_named
from q8codec.recipes.overrides import Overrides
from q8codec.recipes.recipe import Recipe
from q8codec.storage.stores import PathLike
from q8codec.transforms.keys import KeyChanges
from q8codec.writing.destination import Destination


class Options(TypedDict, total=False):
    """The keywords that both calls take. The docstring of `quantize_model` describes them."""

    method: Method | None
    imatrix: PathLike | None
    keep: str | Iterable[str]
    like: PathLike | None
    pure: bool
    output_tensor_type: str | None
    token_embedding_type: str | None
    tensor_types: Mapping[str, str] | None
    tensor_type_file: PathLike | None
    set: Mapping[str, object] | None
    set_file: Mapping[str, PathLike] | None
    override_kv: str | Iterable[str]
    split_size: int | str | None
    dry_run: bool
    force: bool
    threads: int | None
    progress: Progress | None


class Order(NamedTuple):
    recipe: Recipe
    keys: KeyChanges
    destination: Destination


def order_of(type: str, dest: PathLike, options: Options, **of_recipe: Any) -> Order:
    """`of_recipe` are fields of the `Recipe` that only one of the two calls has."""
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    destination = Destination(
        dest,
        options.get("split_size"),
        options.get("dry_run", False),
        options.get("force", False),
        options.get("threads"),
        options.get("progress"),
    )
    destination.require_gguf_name()
    overrides = Overrides.of(
        options.get("output_tensor_type"),
        options.get("token_embedding_type"),
        options.get("tensor_types"),
        options.get("tensor_type_file"),
        options.get("like"),
    )
    keys = KeyChanges(
        options.get("set"),
        options.get("set_file"),
        overrides=patterns(options.get("override_kv", ())),
    )
    recipe = Recipe(
        mix_named(type),
        method=options.get("method"),
        imatrix=options.get("imatrix"),
        keep=patterns(options.get("keep", ())),
        pure=options.get("pure", False),
        overrides=overrides,
        **of_recipe,
    )
    return Order(recipe, keys, destination)

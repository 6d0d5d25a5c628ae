"""What a caller of `quantize_model` or `convert_model` asks for, checked before any is done."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypedDict

from q8codec.errors import DataError
from q8codec.files.source import patterns
from q8codec.files.types import Q8_0, type_named
from q8codec.files.walk import Progress
from q8codec.formats.encoder import Method
from q8codec.llama_cpp.mixes import Mix, mix_named
from q8codec.recipes.overrides import Overrides
from q8codec.recipes.recipe import COPY, Recipe
from q8codec.storage.stores import PathLike
from q8codec.transforms.keys import KeyChanges
from q8codec.writing.destination import Destination
from q8codec.writing.names import has_place_for_type, require_named_as, with_type


class Options(TypedDict, total=False):
    """The keywords that both calls take. The docstring of `quantize_model` describes them."""

    method: Method | None
    imatrix: PathLike | None
    balance: bool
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
    remote: bool
    dry_run: bool
    force: bool
    threads: int | None
    progress: Progress | None


class Order(NamedTuple):
    outputs: list[tuple[Recipe, Destination]]  # one for each type
    keys: KeyChanges
    remote: bool  # a dry run needs only headers, so it too reads by ranges


Types: TypeAlias = str | Sequence[str] | None


def _mixes(types: Types, dest: PathLike, has_example: bool, how: str) -> list[Mix]:
    if has_example and has_place_for_type(dest):
        raise DataError(f"--like (in Python, like=) gives no type to put into the name {dest}")
    if types is None:
        if not has_example:
            require_named_as(Q8_0, dest, how)
        types = Q8_0
    words = types if isinstance(types, list | tuple) else str(types).split(",")
    names = [str(word).strip().upper() for word in words] or [""]
    mixes = list(dict.fromkeys(COPY if name == COPY.name else mix_named(name) for name in names))
    if len(mixes) > 1 and not has_place_for_type(dest):
        raise DataError(
            f"several types need several files: put {{FTYPE}} into the name {dest},"
            " as in 'model-{FTYPE}.gguf'"
        )
    return mixes


def order_of(
    source: PathLike,
    dest: PathLike,
    types: Types,
    options: Options,
    *,
    how: str,
    keep_split: bool = False,
    **of_recipe: Any,
) -> Order:
    """`how` tells a user how to give a type. `of_recipe` are further fields of each `Recipe`."""
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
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
    mixes, keep = _mixes(types, dest, bool(overrides.like), how), patterns(options.get("keep", ()))
    packs_some = any(type_named(mix.main_type).format for mix in mixes)

    def recipe_for(mix: Mix) -> Recipe:
        # A release has a float file beside the quantized ones, to which these do not apply.
        is_spared = packs_some and not (type_named(mix.main_type).format or overrides)
        return Recipe(
            mix,
            method=None if is_spared else options.get("method"),
            imatrix=None if is_spared else options.get("imatrix"),
            balance=options.get("balance", False) and not is_spared,
            keep=keep,
            pure=options.get("pure", False),
            overrides=overrides,
            **of_recipe,
        )

    def destination_for(mix: Mix) -> Destination:
        destination = Destination(
            with_type(dest, mix.name),
            options.get("split_size"),
            options.get("dry_run", False),
            options.get("force", False),
            options.get("threads"),
            options.get("progress"),
            source=source,
            keep_split=keep_split,
        )
        destination.require_gguf_name()
        return destination

    remote = options.get("remote", False) or options.get("dry_run", False)
    return Order([(recipe_for(mix), destination_for(mix)) for mix in mixes], keys, remote)

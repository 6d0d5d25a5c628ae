"""Finds each tensor that a family's table lists in a checkpoint, and accounts for the rest."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from q8codec.convert.config import OTHER_CONVERTER, Config
from q8codec.convert.family import Family, Weight
from q8codec.convert.rope import rope_of
from q8codec.errors import DataError
from q8codec.files.source import Source, Tensors, left_out_notes
from q8codec.files.tensor import StoredTensor
from q8codec.phrases import some_of
from q8codec.transforms import derived
from q8codec.transforms.fp8 import FOR_ACTIVATIONS, UNUSED_SCALES

# What compiling, sharding and checkpointing a model put into its names.
TORCH_WRAPPERS = r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
# What the classes of transformers put before the names of the model that they wrap.
_WRAPPERS = re.compile(r"^((model|language_model|transformer|bert)\.)+")
_LEFT_OUT = {
    "rope frequencies, which llama.cpp makes itself": r"rotary_emb\.inv_freq$",
    "the value head, which only training uses": r"^v_head\.",
    # Beside wider weights, only a family's table can tell that these are no weights of the model.
    UNUSED_SCALES: f"({'|'.join(map(re.escape, FOR_ACTIVATIONS))})$",
}
_DRAFT = {"the draft layer": r"^mtp\."}
EXPERT = "{expert}"


def table_name(family: Family, name: str) -> str:
    """A checkpoint's name for a tensor, as the family's table spells it."""
    name = _WRAPPERS.sub("", re.sub(TORCH_WRAPPERS, "", name))
    for old, new in family.renames.items():
        name = re.sub(old, new, name)
    return name


def sources_of(row: Weight, config: Config) -> list[str]:
    """A row's name in the checkpoint or, if it stacks experts, the name of each."""
    experts = config.count("num_experts") if EXPERT in row.source else 1
    return [row.source.replace(EXPERT, str(number)) for number in range(experts)]


def by_table_name(family: Family, source: Source) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for tensor in source.tensors.values():
        if (other := tensors.setdefault(table_name(family, tensor.name), tensor)) is not tensor:
            raise DataError(f"{other.place} and {tensor.place} are the same weight; keep one")
    return tensors


def left_out_of(family: Family) -> dict[str, str]:
    """What each part that is not converted is, and a regular expression for its tensors."""
    return {**_LEFT_OUT, **family.left_out}


class _Checkpoint:
    """Tensors under the names that the tables use, and a record of which were taken."""

    def __init__(self, family: Family, source: Source) -> None:
        self.tensors = by_table_name(family, source)
        self.taken: set[str] = set()

    def has(self, weight: Weight) -> bool:
        return weight.source.replace(EXPERT, "0") in self.tensors

    def _take_one(self, name: str, formulas: Sequence[str], config: Config) -> StoredTensor:
        if name not in self.tensors:
            raise DataError(
                f"the weights have no tensor {name!r}, which config.json calls for:"
                " they are incomplete, or belong to another config"
            )
        tensor, shape = self.tensors[name], tuple(map(config.size, formulas))
        if not tensor.type.form:
            raise DataError(f"{tensor.place} is {tensor.type}, not floating-point")
        if tensor.shape != shape:
            raise DataError(
                f"config.json disagrees with the weights: {tensor.place} has shape {tensor.shape},"
                f" but ({', '.join(formulas)}) is {shape}"
            )
        self.taken.add(name)
        return tensor

    def take(self, weight: Weight, config: Config) -> StoredTensor:
        parts = [self._take_one(name, weight.shape, config) for name in sources_of(weight, config)]
        is_stacked = EXPERT in weight.source
        tensor = derived.joined(parts, (len(parts), *parts[0].shape)) if is_stacked else parts[0]
        return weight.step(tensor, config) if weight.step else tensor

    def account_for_rest(self, family: Family, unwanted: Mapping[str, str]) -> dict[str, str]:
        rest = {name: self.tensors[name] for name in self.tensors if name not in self.taken}
        left_out: dict[str, str] = {}
        for what, pattern in unwanted.items():
            left_out |= {
                rest.pop(name).name: what for name in list(rest) if re.search(pattern, name)
            }
        if rest:
            raise DataError(
                f"the {family.architecture} model that config.json describes has no place for"
                f" tensor {some_of([tensor.name for tensor in rest.values()])}: mend the config"
                f" if it is wrong, or try {OTHER_CONVERTER}"
            )
        return left_out


def _prefixed(weights: Sequence[Weight], name: str, source: str) -> list[Weight]:
    return [row._replace(name=name + row.name, source=source + row.source) for row in weights]


def tables(family: Family, config: Config) -> Iterator[tuple[Sequence[Weight], Config]]:
    yield family.weights, config
    layers = family.layers(config)
    for number, layer in enumerate(layers):
        source = family.layer_prefix.format(number)
        yield _prefixed(family.layer_weights, f"blk.{number}.", source), layer
    if config.get("draft_layers"):
        yield _prefixed(family.draft_weights, f"blk.{len(layers)}.", ""), config


def idle_weights(family: Family, config: Config) -> set[str]:
    """Those that a layer may hold and never uses, as Gemma 4's do that share K and V."""
    _, *layers = tables(family, config)
    return {row.source for rows, layer in layers for row in rows if not row.required(layer)}


@contextmanager
def blaming_mlx(family: Family, source: Source) -> Iterator[None]:
    """MLX renames, transposes or changes the tensors of some families as it saves them."""
    is_mlx = source.metadata.get("format") == "mlx"
    refusal = (
        f"{source.place} was saved by MLX, which lays out this family's weights in its own way;"
        " start from the model as transformers saves it"
    )
    if is_mlx and family.changed_by_mlx:
        raise DataError(refusal)
    try:
        yield
    except DataError as error:
        if is_mlx:
            raise DataError(f"{refusal} ({error})") from None
        raise


def has_draft_layer(family: Family, source: Source) -> bool:
    names = {table_name(family, name) for name in source.tensors} if family.draft_weights else ()
    return any(weight.source in names for weight in family.draft_weights)


def renamed(family: Family, config: Config, source: Source) -> Source:
    """The tensors as llama.cpp wants them, in the order of the tables. Nothing is read yet.

    Each keeps the checkpoint's name as its own, for messages.
    """
    checkpoint = _Checkpoint(family, source)
    drops_draft = family.draft_weights and not config.get("draft_layers")
    unwanted = left_out_of(family) | (_DRAFT if drops_draft else {})
    # Of two tied tensors, safetensors' own `save_model` may keep either.
    embedding, known = family.weights[0].source, checkpoint.tensors
    if config.flag("tie_word_embeddings") and embedding not in known and "lm_head.weight" in known:
        known[embedding] = known.pop("lm_head.weight")

    generated = rope_of(family, config).tensors
    tensors = {name: derived.constant(name, values) for name, values in generated.items()}
    for weights, settings in tables(family, config):
        choices = defaultdict(list)
        for weight in weights:
            if weight.when(settings):
                choices[weight.name].append(weight)
        for name, rows in choices.items():
            weight = next(filter(checkpoint.has, rows), rows[0])
            if checkpoint.has(weight) or weight.required(settings):
                tensors[name] = checkpoint.take(weight, settings)
    left_out = checkpoint.account_for_rest(family, unwanted)
    return source.changed(tensors=Tensors(tensors), notes=left_out_notes(left_out))

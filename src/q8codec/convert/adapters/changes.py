"""What an adapter's tensors do to those of its base, under the names that the families use."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NoReturn

from q8codec.codec.arrays import Array
from q8codec.convert.adapters.idle import on_missing_factors, on_zero_factors
from q8codec.convert.adapters.names import by_plain_name
from q8codec.convert.adapters.settings import Settings
from q8codec.convert.config import Config
from q8codec.convert.family import Family
from q8codec.convert.steps import transpose
from q8codec.convert.tensors import left_out_of, table_name
from q8codec.errors import DataError
from q8codec.files.source import Source, left_out_notes
from q8codec.files.tensor import StoredTensor
from q8codec.transforms import derived
from q8codec.transforms.low_rank import Factors, Update

HEAD = "lm_head.weight"
_PART = re.compile(
    r"(?P<module>.+)\.(?P<part>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]"
    r"|lora_magnitude_vector|token_adapter\.trainable_tokens_delta)"
)
_TOKENS = "token_adapter.trainable_tokens_delta"
# PEFT wraps a module in another. Under these names is the base's own, and under the last a copy.
_ORIGINAL = re.compile(r"\.(token_adapter|base_layer|original_module)(?=\.|$)")
_COPY = ".modules_to_save."
# The stacks of experts, in the order in which PEFT wraps them, and what each expert has in each.
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(slots=True)
class TensorChange:
    """To one tensor. The fields are applied in this order, and each has the base's layout."""

    original: StoredTensor | None = None  # the base's own tensor, which may have been resized
    copy: StoredTensor | None = None  # trained whole, and no longer tied to any other
    token_rows: tuple[list[int], StoredTensor] | None = None
    update: Update | None = None
    norms: StoredTensor | None = None  # DoRA's, one for each output
    outputs_are_columns: bool = False
    added_bias: tuple[StoredTensor, float] | None = None  # and its scale

    @property
    def place(self) -> str:
        """One of the adapter's tensors, for messages."""
        tensors = (
            self.update and self.update.left,
            self.added_bias and self.added_bias[0],
            self.token_rows and self.token_rows[1],
            self.copy,
            self.original,
        )
        return next(f"the adapter's {tensor.place}" for tensor in tensors if tensor)


@dataclass
class Changes:
    by_name: dict[str, TensorChange] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    factors: Factors = field(default_factory=Factors)  # where the updates hold their arrays


def _refuse(tensor: StoredTensor, reason: str) -> NoReturn:
    raise DataError(f"the adapter's {tensor.place} {reason}")


def _require_shape(tensor: StoredTensor, *shape: int) -> None:
    if tensor.shape != shape:
        _refuse(tensor, f"has shape {tensor.shape}, but adapter_config.json calls for {shape}")


class _Module:
    """The tensors that PEFT added to one module. Each is taken once, and any left is refused."""

    def __init__(self, name: str, parts: dict[str, StoredTensor]) -> None:
        self.name, self.parts = _ORIGINAL.sub("", name), dict(parts)
        self.depth = name.count(".base_layer")  # of wrappers around its own
        self.first = next(iter(parts.values()))

    def take(self, part: str, axes: int) -> StoredTensor:
        if part not in self.parts:
            _refuse(self.first, f"lacks its {part}: the adapter is incomplete")
        if len((tensor := self.parts.pop(part)).shape) != axes:
            _refuse(tensor, f"has shape {tensor.shape}; q8codec merges only into matrices")
        return tensor

    def factors(self, a: str, b: str, rank: int, scale: float) -> Update:
        left, right = self.take(b, 2), self.take(a, 2)
        _require_shape(right, rank, right.shape[1])
        _require_shape(left, left.shape[0], rank)
        return Update(left, right, scale)


class _Reader:
    def __init__(self, settings: Settings, family: Family, config: Config) -> None:
        self._settings, self._family, self._config = settings, family, config
        self.changes = Changes()
        self._conv1d = tuple(row.source for row in family.layer_weights if row.step is transpose)

    def _change(self, name: str) -> TensorChange:
        return self.changes.by_name.setdefault(table_name(self._family, name), TensorChange())

    def whole(self, name: str, tensor: StoredTensor) -> None:
        plain = _ORIGINAL.sub("", name).replace(_COPY, ".")
        is_copy = not _ORIGINAL.search(name) and self._settings.saves(plain.rpartition(".")[0])
        change = self._change(plain)
        if is_copy:
            change.copy = tensor
        else:
            change.original = tensor

    def _tokens(self, module: _Module) -> None:
        ids, rows = self._settings.token_ids(module.name), module.take(_TOKENS, 2)
        _require_shape(rows, len(ids), rows.shape[1])
        self._change(f"{module.name}.weight").token_rows = ids, rows

    def _layer(self, module: _Module) -> None:
        settings, name = self._settings, f"{module.name}.weight"
        shares_embeddings = settings.flag("ensure_weight_tying") and name.endswith(HEAD)
        is_tinkers_head = "unembed_tokens" in module.first.name  # which "all-linear" takes in
        if module.depth or not (
            settings.targets(module.name) or shares_embeddings or is_tinkers_head
        ):
            _refuse(module.first, "is for a module that adapter_config.json does not target")
        is_embedding = any("embedding" in part for part in module.parts)
        if not is_embedding and table_name(self._family, name) == self._family.weights[0].source:
            if not is_tied(self._family, self._config):
                _refuse(module.first, "is a linear layer's factor, but its module is the embedding")
            name = HEAD  # Tinker exports a tied output layer's factors under the embedding's name
        parts = [f"lora_embedding_{x}" if is_embedding else f"lora_{x}.weight" for x in "AB"]
        rank, scale = settings.rank(module.name), settings.scale(module.name)
        update, change = module.factors(parts[0], parts[1], rank, scale), self._change(name)
        outputs = update.shape[0]
        if change.update:
            _refuse(module.first, f"and {change.place} are for the same weight")
        change.outputs_are_columns = is_embedding or name.endswith(self._conv1d)
        turns = change.outputs_are_columns
        change.update = self.changes.factors.transposed(update) if turns else update
        if settings.flag("use_dora"):
            change.norms = module.take("lora_magnitude_vector", 1)
            _require_shape(change.norms, outputs)
        if settings.flag("lora_bias"):
            bias = module.take("lora_B.bias", 1)
            _require_shape(bias, outputs)
            self._change(f"{module.name}.bias").added_bias = bias, scale

    def _stack(self, module: _Module, name: str) -> Update:
        """A has each expert's rows together. B has their columns together, or dealt out in turn."""
        settings, factors = self._settings, self.changes.factors
        rank, parameter = settings.rank(name), name.rpartition(".")[2]
        experts = max(module.parts.get("lora_A.weight", module.first).shape[0] // rank, 1)
        b = module.parts.get("lora_B.weight")
        is_grouped = settings.groups_by_expert(parameter)
        if b and b.shape[1:] == (experts, rank):  # Unsloth's way to keep PEFT from loading it
            is_grouped = True
            module.parts["lora_B.weight"] = derived.reshaped(b, (b.shape[0], experts * rank))
        flat = module.factors("lora_A.weight", "lora_B.weight", experts * rank, 1)
        rows, columns = flat.shape

        def by_expert(b: Array) -> Array:
            if is_grouped:
                return b.reshape(rows, experts, rank).transpose(1, 0, 2)
            return b.reshape(rows, rank, experts).transpose(2, 0, 1)

        update = Update(
            factors.rearranged(flat.left, (experts, rows, rank), by_expert),
            derived.reshaped(flat.right, (experts, rank, columns)),
            settings.scale(name),
        )
        # Trainers disagree on which side is the input, and only a square does not show it.
        hidden_side = rows if parameter == "down_proj" else columns
        is_turned = hidden_side != self._config.count("hidden_size")
        if rows == columns:
            is_turned = settings.transposes_stacks
        return factors.transposed(update) if is_turned else update

    def _parameter(self, module: _Module, name: str) -> None:
        if name.endswith(tuple(STACKS)):
            self._change(name).update = self._stack(module, name)
        else:
            rank, scale = self._settings.rank(name), self._settings.scale(name)
            update = module.factors("lora_A.weight", "lora_B.weight", rank, scale)
            self._change(name).update = update

    def module(self, module: _Module) -> None:
        parameters = STACKS if module.name.endswith(".experts") else ["weight"]
        names = (f"{module.name}.{parameter}" for parameter in parameters)
        outermost_first = list(filter(self._settings.targets_parameter, names))[::-1]
        if _TOKENS in module.parts:
            self._tokens(module)
        elif module.depth < len(outermost_first):
            self._parameter(module, outermost_first[module.depth])
        else:
            self._layer(module)
        for tensor in module.parts.values():
            _refuse(tensor, "has no use under the settings in adapter_config.json")


def _require_values(tensor: StoredTensor) -> None:
    if not tensor.type.form:
        _refuse(tensor, f"is {tensor.type}, not F32, F16 or BF16")
    if not (tensor.shape and tensor.size):
        _refuse(tensor, "is empty: it was not gathered from all the GPUs before it was saved")


def read_changes(adapter: Source, settings: Settings, family: Family, config: Config) -> Changes:
    settings = settings.for_model(str(config.get("model_type")))
    reader = _Reader(settings, family, config)
    modules = defaultdict[str, dict[str, StoredTensor]](dict)
    unwanted, left_out = left_out_of(family), {}
    for name, tensor in by_plain_name(adapter).items():
        # What belongs to a part that is left out of the model, such as its vision, goes with it.
        in_tables = table_name(family, name)
        if part := next((what for what in unwanted if re.search(unwanted[what], in_tables)), None):
            left_out[tensor.name] = f"the adapter's changes to {part}"
            continue
        _require_values(tensor)
        if added := _PART.fullmatch(name):
            modules[added["module"]][added["part"]] = tensor
        else:
            reader.whole(name, tensor)
    for name, tensors in modules.items():
        reader.module(_Module(name, tensors))
    reader.changes.notes += [
        *left_out_notes(left_out),
        *on_missing_factors(modules, reader.changes.by_name, settings, family, config),
        *on_zero_factors(modules.values()),
    ]
    changes = reader.changes.by_name.values()
    if not changes:
        raise DataError(f"{adapter.place} changes no weight of the text model")
    if settings.get("trainable_token_indices") and not any(c.token_rows for c in changes):
        settings.refuse("trainable_token_indices", "the adapter has no rows for those tokens")
    return reader.changes


def is_tied(family: Family, config: Config) -> bool:
    """Whether the embedding serves as the output layer too."""
    return config.flag("tie_word_embeddings") and any(row.source == HEAD for row in family.weights)


def vocabulary_size(changes: Changes, family: Family, base_size: int) -> int:
    """The rows of the embedding that was trained, which may have been resized first."""
    of_tokens = [
        changes.by_name.get(name, TensorChange()) for name in (family.weights[0].source, HEAD)
    ]
    for change in of_tokens:
        if shaped := change.copy or change.original or change.update:
            return shaped.shape[0]
    ids = [max(change.token_rows[0]) for change in of_tokens if change.token_rows]
    return max(base_size, max(ids, default=0) + 1)

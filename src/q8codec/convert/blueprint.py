"""The tensors that a GGUF model's own hyperparameters call for, by the converter's tables.

Those tables speak of a Hugging Face config, so the keys are first turned back into one.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from q8codec.codec.arrays import Shape
from q8codec.convert.config import Config
from q8codec.convert.families import FAMILIES
from q8codec.convert.families.common import FULL, SLIDING
from q8codec.convert.family import Family, Weight
from q8codec.convert.steps import transpose
from q8codec.errors import DataError
from q8codec.llama_cpp.loaded import Loaded
from q8codec.llama_cpp.tensors import JOINED
from q8codec.llama_cpp.vocabulary import PREFIX, TOKENS

# Each setting that the tables use, and the key that holds it.
_KEY_OF = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "num_experts": "expert_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "full_attention_interval": "full_attention_interval",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_value_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}


class Slot(NamedTuple):
    shape: Shape | None  # None where the keys do not say
    is_required: bool


def families_of(architecture: str) -> list[Family]:
    return [family for family in FAMILIES if family.architecture == architecture]


def _settings(family: Family, model: Loaded) -> Config:
    settings = {name: model[f".{key}"] for name, key in _KEY_OF.items()}
    settings |= {
        "num_hidden_layers": model.count(".block_count") - model.count(".nextn_predict_layers"),
        "num_kv_shared_layers": model.count(".attention.shared_kv_layers"),
        "enable_moe_block": model.count(".expert_count") > 0,
        "vocab_size": model.length(TOKENS) or model[".vocab_size"],
        "type_vocab_size": model.keys.get(f"{PREFIX}token_type_count"),
        "tie_word_embeddings": True,  # the output layer may always be left out
    }
    if isinstance(slides := model[".attention.sliding_window_pattern"], list):
        settings["layer_types"] = [SLIDING if each else FULL for each in slides]
    return Config(settings, family.defaults)


def _of_layer(config: Config, model: Loaded, number: int, *, has_values: bool) -> Config:
    lists = {name: config.get(name) for name in _KEY_OF if isinstance(config.get(name), list)}
    settings = {name: next(iter(values[number:]), None) for name, values in lists.items()}
    slides = config.values.get("layer_types", [])[number : number + 1] == [SLIDING]
    if slides and (size := model.count(".attention.key_length_swa")):
        settings["head_dim"] = size
    # No key says that a layer takes its keys as its values.
    return config.changed(settings | {"layer": number, "attention_k_eq_v": not has_values})


def _shape(weight: Weight, config: Config) -> Shape | None:
    formulas = ("num_experts",) * ("{expert}" in weight.source) + weight.shape
    with suppress(DataError):
        shape = tuple(map(config.size, formulas))
        return shape[::-1] if weight.step is transpose else shape
    return None


def _slots(weights: Sequence[Weight], config: Config) -> dict[str, Slot]:
    """Of several rows with one name, the first has the shape that the GGUF has."""
    used = [weight for weight in reversed(weights) if weight.when(config)]
    slots = {weight.name: Slot(_shape(weight, config), weight.required(config)) for weight in used}
    return dict(reversed(slots.items()))


def _as_joined_in(held: Collection[str], slots: dict[str, Slot], family: Family) -> None:
    """Follow a layer that has one tensor where the table has several, or the reverse."""
    for whole, parts in {**JOINED, **family.joined_elsewhere}.items():
        if whole in held and parts[0] in slots and whole not in slots:
            shapes = [slots.pop(part).shape or () for part in parts if part in slots]
            rows = sum(shape[-2] for shape in shapes if len(shape) > 1)
            is_known = all(len(shape) > 1 for shape in shapes)
            slots[whole] = Slot((*shapes[0][:-2], rows, shapes[0][-1]) if is_known else None, True)
        elif parts[0] in held and whole in slots and parts[0] not in slots:
            del slots[whole]
            slots |= dict.fromkeys(parts, Slot(None, True))


def blueprint(
    family: Family, model: Loaded, layers: Sequence[Collection[str]]
) -> Iterator[tuple[str, Slot]]:
    """`layers` has the names that the file holds in each layer, without `blk.N.`.

    Raises:
        DataError: The keys describe a model that the family's tables do not.
    """
    config = _settings(family, model)
    yield from _slots(family.weights, config).items()
    for number, held in enumerate(layers):
        is_draft = number >= config.count("num_hidden_layers")
        layer = _of_layer(config, model, number, has_values="attn_v.weight" in held)
        slots = _slots(family.draft_weights if is_draft else family.layer_weights, layer)
        _as_joined_in(held, slots, family)
        yield from ((f"blk.{number}.{name}", slot) for name, slot in slots.items())

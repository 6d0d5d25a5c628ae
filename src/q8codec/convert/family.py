"""The terms in which a family of models is described. The tables are in `families/`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from q8codec.convert.config import Config
from q8codec.files.tensor import StoredTensor

Condition: TypeAlias = Callable[[Config], bool]
Step: TypeAlias = Callable[[StoredTensor, Config], StoredTensor]
# A formula for `Config.size`, or a function whose result is written unless it is None.
KeyValue: TypeAlias = str | Callable[[Config], Any]

_MOST_LAYERS = 512  # LLAMA_MAX_LAYERS
# Of the settings beside `text_config`, transformers applies only these to the text model.
_DECIDED_OUTSIDE = ("model_type", "architectures", "auto_map", "is_causal", "tie_word_embeddings")


def always(_: Config) -> bool:
    return True


class Weight(NamedTuple):
    """One tensor. Of several rows with the same name, the first whose source exists is used."""

    name: str  # in GGUF
    source: str  # in the checkpoint; with "{expert}" in it, one for each expert, to be stacked
    shape: tuple[str, ...]  # of the source, as formulas for `Config.size`
    step: Step | None = None
    when: Condition = always  # otherwise the model has no such tensor
    required: Condition = always
    reorders_columns: bool = False  # whether `step` does, and not rows; adapter files must know


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str  # llama.cpp's name
    model_types: Sequence[str]  # `model_type` in config.json
    classes: Sequence[str]  # `architectures` in config.json
    defaults: Mapping[str, Any]  # what transformers assumes of a setting that is left out
    requires: Mapping[str, Sequence[object]]  # settings of which llama.cpp runs only these values
    checks: Sequence[Callable[[Config], None]] = ()  # refusals that `requires` cannot express
    keys: Mapping[str, KeyValue]  # metadata, without the architecture's prefix
    rope_types: Sequence[str] = ()
    rope_aliases: Mapping[str, str] = field(default_factory=dict)  # older names of those types
    rope_by_layer_type: bool = False  # whether sliding and full attention have a rope each
    partial_rope: bool = False  # whether llama.cpp can rotate only a part of each head
    # A sliding window that the model has and llama.cpp does not apply.
    ignored_window: Callable[[Config], int | None] = lambda _: None
    # What llama.cpp b8224 does with this model, if it runs the rest of the family but not this.
    in_older_builds: Callable[[Config], str | None] = lambda _: None
    weights: Sequence[Weight]
    layer_prefix: str = "layers.{}."
    layer_weights: Sequence[Weight]
    layer_settings: Callable[[Config], Mapping[str, Any]] = lambda _: {}  # where layers differ
    draft_weights: Sequence[Weight] = ()  # an optional last layer, for speculative decoding
    renames: Mapping[str, str] = field(default_factory=dict)  # regular expressions, for sources
    left_out: Mapping[str, str] = field(default_factory=dict)  # what it is: a regular expression
    changed_by_mlx: bool = False  # whether MLX saves other values under the same names and shapes
    # Pairs of a layer's tensors that some versions of llama.cpp's converter join into one.
    joined_elsewhere: Mapping[str, tuple[str, str]] = field(default_factory=dict)

    def _text_settings(self, whole: Config) -> Mapping[str, Any]:
        """A model with vision keeps its text model's settings in `text_config`."""
        has_vision = f"{whole.get('model_type')}_text" in self.model_types
        if not (has_vision and whole.section("text_config")):
            return whole.values
        token_ids = {key: id for key, id in whole.values.items() if key.endswith("_token_id")}
        decided = {key: whole.get(key) for key in _DECIDED_OUTSIDE if whole.get(key) is not None}
        return {**token_ids, **whole.section("text_config"), **decided}

    def settings(self, whole: Config) -> Config:
        """The text model's settings, from all of config.json.

        Raises:
            DataError: llama.cpp would not run the model as transformers does.
        """
        if whole.get("configuration_files"):
            whole.refuse(
                "configuration_files",
                "transformers then reads one of those files; copy the right one to config.json",
            )
        # Whether there is a draft layer is for the weights to say.
        config = Config({**self._text_settings(whole), "draft_layers": 0}, self.defaults)
        self.layers(config)  # bounds their number, before any check loops over them
        for key, allowed in self.requires.items():
            config.require(key, *allowed)
        for check in self.checks:
            check(config)
        return config

    def layers(self, config: Config) -> list[Config]:
        """The settings of each layer, among which is its number, as `layer`."""
        count = config.count("num_hidden_layers", most=_MOST_LAYERS)
        layers = [config.changed({"layer": number}) for number in range(count)]
        return [layer.changed(self.layer_settings(layer)) for layer in layers]


def flag(key: str) -> Condition:
    return lambda config: config.flag(key)


def number(key: str) -> KeyValue:
    return lambda config: config.number(key)


def number_if_set(key: str) -> KeyValue:
    return lambda config: config.number(key) if config.get(key) else None


def only(when: Condition, weights: Iterable[Weight]) -> list[Weight]:
    return [weight._replace(when=when) for weight in weights]


def biases(weights: Iterable[Weight]) -> list[Weight]:
    """The bias of each weight, which has a value for each of its rows."""
    return [
        weight._replace(
            name=weight.name.removesuffix("weight") + "bias",
            source=weight.source.removesuffix("weight") + "bias",
            shape=weight.shape[:1],
        )
        for weight in weights
    ]

"""adapter_config.json. Each of PEFT's settings is applied, or changes no weight, or is refused."""

import math
import re
from collections.abc import Mapping
from typing import Any

from q8codec.convert.config import Config, shown
from q8codec.errors import DataError

APPLIED = (
    "peft_type", "task_type", "peft_version", "base_model_name_or_path", "revision",
    "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
    "target_parameters", "modules_to_save", "trainable_token_indices", "ensure_weight_tying",
    "init_lora_weights", "auto_mapping",
)  # fmt: skip
WITHOUT_EFFECT = (
    # These bear only on training.
    "lora_dropout", "inference_mode", "runtime_config", "bias",
    # PEFT overrules this one by the kind of each layer.
    "fan_in_fan_out",
    # These count only with a value of another setting that is refused.
    "eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config",
    "qalora_group_size", "megatron_core",
)  # fmt: skip
MERGE_WITH_PEFT = "merge it with PEFT's merge_and_unload(), and convert the result"
REFUSED = {
    "alora_invocation_tokens": "the adapter acts only after those tokens, so it cannot be merged",
    "arrow_config": "such an adapter chooses among others for each token, so it cannot be merged",
    **dict.fromkeys(
        (
            "layer_replication", "use_qalora", "use_bdlora", "kasa_config", "velora_config",
            "monteclora_config", "megatron_config",
        ),
        f"q8codec does not apply that; {MERGE_WITH_PEFT}",
    ),
}  # fmt: skip
_TASKS = (None, "CAUSAL_LM", "FEATURE_EXTRACTION", "SEQ_CLS")
# The others, such as PiSSA's, take the adapter's first values out of the base.
_STARTS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_DEFAULTS = {"r": 8, "lora_alpha": 8, "init_lora_weights": lambda _: True}
# What PEFT targets if target_modules is null, by model_type. For other types it targets no module.
_USUAL_TARGETS = {
    **dict.fromkeys(
        ("llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma3_text"), ("q_proj", "v_proj")
    ),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), ("query", "value")),
    "gpt2": ("c_attn",),
    "gemma4": r".*language_model\..*\.(q_proj|v_proj)",
}
# "all-linear" leaves out the output layer, and an embedding is not linear.
_NOT_LINEAR = re.compile(r"(.*\.)?(lm_head|embed_tokens\w*|\w+_embeddings|wte|wpe)")
_FIRST_WITH_UPRIGHT_STACKS, _NEWEST_KNOWN = [0, 19, 1], [0, 22, 0]  # versions of PEFT
_TRAINERS_KEY = re.compile(r"unsloth_.*|lora_B_layout|metadata")
_LAYOUT, _GROUPED = "lora_B_layout", "grouped_by_expert"


def _is_named(module: str, names: list[str]) -> bool:
    return any(f".{module}".endswith(f".{name}") for name in names)


class Settings(Config):
    """`module` is a layer's name in the model that was trained, such as "model.layers.0.mlp"."""

    def __init__(self, values: Mapping[str, Any], place: str) -> None:
        super().__init__(values, _DEFAULTS, place)
        if self.get("peft_type") != "LORA":
            advice = f"; {MERGE_WITH_PEFT}" if self.get("peft_type") else ""
            self.refuse("peft_type", f"q8codec merges only PEFT's LORA adapters{advice}")
        if self.get("task_type") not in _TASKS:
            self.refuse("task_type", "llama.cpp runs no model for that task")
        if str(self.get("init_lora_weights")).lower() not in _STARTS_THAT_KEEP_THE_BASE:
            self.refuse(
                "init_lora_weights",
                "that changes the base before training; save it as a plain LoRA, with PEFT's"
                f" path_initial_model_for_weight_conversion, or {MERGE_WITH_PEFT}",
            )
        self._version = list(map(int, re.findall(r"\d+", str(self.get("peft_version")))[:3]))
        for key in (key for key, value in values.items() if value not in (None, False, [])):
            if key in REFUSED:
                self.refuse(key, REFUSED[key])
            # PEFT ignores a key that it does not know, so only a later version can have used one.
            is_known = key in APPLIED or key in WITHOUT_EFFECT or _TRAINERS_KEY.fullmatch(key)
            if not is_known and self._version > _NEWEST_KNOWN:
                self.refuse(
                    key,
                    "q8codec knows the settings only of PEFT 0.22 and older. Remove this one if it"
                    f" changes no weight, or else {MERGE_WITH_PEFT}",
                )
        self._patterns = {
            key: {self._compiled(key, rf"(.*\.)?({end})"): end for end in self.section(key)}
            for key in ("rank_pattern", "alpha_pattern")
        }

    def for_model(self, model_type: str) -> "Settings":
        """With the targets that PEFT chooses for such a model, if none are given."""
        if self.get("target_modules") is not None:
            return self
        usual = _USUAL_TARGETS.get(model_type, ())
        targets = usual if isinstance(usual, str) else list(usual)
        return Settings({**self.values, "target_modules": targets}, self._place)

    @property
    def targets_all_linear(self) -> bool:
        return str(self.get("target_modules")).lower() == "all-linear"

    def _compiled(self, key: str, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except re.error as error:
            self.refuse(key, f"it must hold regular expressions ({error})")

    def names(self, key: str) -> list[str]:
        value = self.get(key) or []
        return [value] if isinstance(value, str) else list(map(str, value and self.items(key)))

    def _for_module(self, module: str, key: str, patterns: str) -> tuple[Config, str]:
        """Where to read a setting: in the first pattern that matches, or else under its key."""
        for pattern, text in self._patterns[patterns].items():
            if pattern.fullmatch(module):
                name = f"{patterns}[{shown(text)}]"
                return Config({name: self.section(patterns)[text]}, place=self._place), name
        return self, key

    def rank(self, module: str) -> int:
        config, key = self._for_module(module, "r", "rank_pattern")
        return config.count(key)

    def scale(self, module: str) -> float:
        config, key = self._for_module(module, "lora_alpha", "alpha_pattern")
        rank = self.rank(module)
        return config.number(key, least=0) / (math.sqrt(rank) if self.flag("use_rslora") else rank)

    def _lists(self, key: str, module: str) -> bool:
        """A text is a pattern for the whole name, and a list holds the ends of names."""
        if isinstance(pattern := self.get(key), str):
            return bool(self._compiled(key, pattern).fullmatch(module))
        return _is_named(module, self.names(key))

    def _is_in_chosen_layer(self, module: str) -> bool:
        chosen = self.get("layers_to_transform")
        if chosen in (None, []) or module in self.names("target_modules"):
            return True
        lists = "|".join(self.names("layers_pattern")) or "[^.]*"
        layer = self._compiled("layers_pattern", rf"(^|\.)({lists})\.(?P<n>\d+)\.").search(module)
        numbers = chosen if isinstance(chosen, list) else [chosen]
        return layer is not None and int(layer["n"]) in numbers

    def targets(self, module: str) -> bool:
        """Whether PEFT would give the module a pair of factors, and so load them."""
        if self._lists("exclude_modules", module):
            return False
        if self.targets_all_linear:
            return not _NOT_LINEAR.fullmatch(module)
        return self._lists("target_modules", module) and self._is_in_chosen_layer(module)

    def targets_parameter(self, name: str) -> bool:
        return _is_named(name, self.names("target_parameters"))

    def saves(self, module: str) -> bool:
        """Whether the module was trained whole, as a copy of the base's."""
        return _is_named(module, self.names("modules_to_save"))

    def token_ids(self, module: str) -> list[int]:
        """The rows that were trained. An output layer that is not listed shares the embedding's."""
        key, config = "trainable_token_indices", Config(self.values, place=self._place)
        if isinstance(by_layer := self.get(key), dict) and by_layer:
            config = Config(by_layer, place=f"{self._place}: {key}")
            key = next(filter(module.endswith, by_layer), next(iter(by_layer)))
        listed = config.listed(key)
        ids = [listed.count(item, least=0) for item in listed.values]
        if not ids or len(set(ids)) < len(ids):
            raise DataError(f"{self._place}: trainable_token_indices must list each token once")
        return ids

    @property
    def transposes_stacks(self) -> bool:
        """Older versions of PEFT took each expert's matrix to be (inputs, outputs)."""
        return self._version < _FIRST_WITH_UPRIGHT_STACKS

    def groups_by_expert(self, parameter: str) -> bool:
        """Whether a stack's B is (outputs, experts, rank). PEFT's is (outputs, rank, experts).

        Unsloth records which. Up to 2026.9.5 it recorded nothing, and always grouped them.
        """
        mapping = self.inner("auto_mapping")
        for marks in (self, mapping):
            stated = marks.inner("unsloth_fused_expert_lora").inner("parameters").inner(parameter)
            stated = stated if stated.values else marks
            if (layout := stated.get(_LAYOUT)) is not None:
                if layout not in (_GROUPED, "rank_major"):
                    stated.refuse(_LAYOUT, "q8codec knows no such layout; merge it with Unsloth")
                return bool(layout == _GROUPED)
        return mapping.flag("unsloth_fixed")

"""Every setting in Sentence Transformers' files is read, required or harmless, or else refused."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from q8codec.convert.config import Config, shown
from q8codec.errors import DataError

IDENTITY = ("torch.nn.modules.linear.Identity", "torch.nn.Identity")
# Sentence Transformers names the pooling now, and used to have a flag for each.
POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ON_THE_POOLED = dict.fromkeys(("module_input_name", "module_output_name"), ("sentence_embedding",))


class Rules(NamedTuple):
    """For one file, or one object in it. A required setting may also be absent or null."""

    read: Sequence[str] = ()
    requires: Mapping[str, Sequence[object]] = {}
    harmless: Sequence[str] = ()
    sections: Mapping[str, "Rules"] = {}

    def known(self) -> set[str]:
        return {*self.read, *self.requires, *self.harmless, *self.sections}


# Arguments for transformers' from_pretrained. Any other would override a file of the model's.
_LOADING = Rules(
    harmless=(
        *("dtype", "torch_dtype", "attn_implementation", "use_cache", "device_map"),
        *("trust_remote_code", "add_pooling_layer", "use_safetensors"),
    )
)
_TOKENIZING = Rules(
    read=["model_max_length"], harmless=("trust_remote_code", "padding_side", "use_fast")
)
_PROCESSING = Rules(
    sections={
        "text": Rules(read=["max_length"], harmless=("padding", "pad_to_multiple_of")),
        "chat_template": Rules(read=["add_generation_prompt", "enable_thinking"]),
    }
)
_CALL = Rules(read=["method_output_name", "format"], requires={"method": ["forward"]})
_OTHER_MODALITIES = ("image", "audio", "video", "image+text", "audio+text", "text+video")

MODULE_ENTRY = Rules(read=["type", "path"], requires={"kwargs": [[]]}, harmless=["idx", "name"])
MODEL = Rules(
    read=["prompts", "default_prompt_name", "truncate_dim", "similarity_fn_name", "activation_fn"],
    requires={"model_type": ["SentenceTransformer", "CrossEncoder"]},
    harmless=["__version__", "requirements", "keep_in_fp32_modules"],
)
MODULES = {
    "Transformer": Rules(
        read=["transformer_task", "module_output_name", "max_seq_length", "do_lower_case"],
        requires=dict.fromkeys(
            ("tokenizer_name_or_path", "query_length", "document_length", "query_expansion"), ()
        ),
        harmless=["unpad_inputs", "backend", "cache_dir"],
        sections={
            **dict.fromkeys(("model_kwargs", "model_args"), _LOADING),
            **dict.fromkeys(("config_kwargs", "config_args"), _LOADING),
            **dict.fromkeys(("processor_kwargs", "tokenizer_args"), _TOKENIZING),
            "processing_kwargs": _PROCESSING,
            "modality_config": Rules(
                harmless=_OTHER_MODALITIES, sections={"text": _CALL, "message": _CALL}
            ),
        },
    ),
    "Pooling": Rules(
        read=["pooling_mode", "include_prompt", *POOLING_FLAGS],
        harmless=["embedding_dimension", "word_embedding_dimension"],
    ),
    "Dense": Rules(
        read=["in_features", "out_features", "bias", "activation_function"],
        requires={**_ON_THE_POOLED, "use_residual": [False], "init_weight": (), "init_bias": ()},
    ),
    "Normalize": Rules(requires=_ON_THE_POOLED),
    "Dropout": Rules(harmless=["dropout"]),
    "LogitScore": Rules(
        read=["true_token_id", "false_token_id"], requires={"module_input_name": ["causal_logits"]}
    ),
}


def require(settings: Config, key: str, *allowed: object) -> None:
    if settings.get(key) not in (None, *allowed):
        choices = f"only {' or '.join(map(shown, allowed))}" if allowed else "nothing like it"
        settings.refuse(key, f"llama.cpp has {choices}; use Sentence Transformers for this model")


def checked(values: Mapping[str, Any], rules: Rules, place: str) -> Config:
    """The settings. Those in a section have names such as "processing_kwargs.text.max_length"."""
    flat: dict[str, Any] = {}
    settings = Config(flat, place=place)

    def visit(values: Mapping[str, Any], rules: Rules, prefix: str) -> None:
        for key, value in values.items():
            name = prefix + key
            flat[name] = value
            if key in rules.sections:
                visit(settings.section(name), rules.sections[key], f"{name}.")
            elif key in rules.requires:
                require(settings, name, *rules.requires[key])
            elif key not in rules.known():
                raise DataError(
                    f"{place} has the setting {shown(name)}, which q8codec does not apply, so the"
                    " file could be another model. Remove it if it changes no result; move it to"
                    " config.json or tokenizer_config.json if it overrides one of them"
                )

    visit(values, rules, "")
    return settings

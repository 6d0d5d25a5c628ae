"""Refuses settings in tokenizer_config.json with which transformers would tokenize otherwise.

tests/convert/test_tokenizer_settings.py lists the settings that are harmless, each with its reason.
"""

from q8codec.convert.tokenizer.pipelines import Kind, Pipeline, Prefix
from q8codec.convert.tokenizer.schema import TokenizerConfig
from q8codec.errors import DataError

# Each gives transformers a part of the tokenizer from elsewhere than the usual files.
REPLACING = ("fast_tokenizer_files", "init_inputs", "vocab", "merges", "gguf_file")
FEWEST_TOKENS_TO_FIX = 100_001  # transformers applies fix_mistral_regex only from here


def require_plain_settings(config: TokenizerConfig) -> None:
    code = config.auto_map
    if code and (isinstance(code, list) or code.get("AutoTokenizer")):
        raise DataError(
            "tokenizer_config.json names code of the model's own as its tokenizer (auto_map), "
            "which is never run here. If the other files describe it fully, remove auto_map"
        )
    if config.split_special_tokens:
        raise DataError(
            "split_special_tokens in tokenizer_config.json makes transformers spell out special "
            "tokens, even those of a chat template, and llama.cpp would keep them whole. Remove it "
            "if the model was trained with whole ones"
        )
    for setting in REPLACING:
        if getattr(config, setting):
            raise DataError(
                f"{setting} in tokenizer_config.json replaces a part of the tokenizer's files. "
                "Save the tokenizer that transformers loads as tokenizer.json, and remove it"
            )


def require_agreement(config: TokenizerConfig, pipeline: Pipeline, tokens: int) -> None:
    """transformers lets these settings override tokenizer.json, and other libraries do not."""
    tokenizer_class = config.tokenizer_class or ""
    # Other classes leave a byte-level tokenizer as it is, whatever add_prefix_space says.
    obeys_prefix_setting = pipeline.name == "gpt-2" or tokenizer_class.startswith(("GPT2", "Qwen"))
    in_json: dict[str, bool] = {}
    defaults: dict[str, bool] = {}
    if pipeline.kind is Kind.WORDPIECE:
        in_json["do_lower_case"] = pipeline.lowercases
        in_json["strip_accents"] = pipeline.strips_accents
        in_json["tokenize_chinese_chars"] = True
        if not tokenizer_class or tokenizer_class.startswith("Bert"):
            defaults = {"do_lower_case": True, "strip_accents": pipeline.lowercases}
    elif pipeline.kind is not Kind.BYTE_LEVEL or obeys_prefix_setting:
        in_json["add_prefix_space"] = pipeline.prefix is not Prefix.NEVER
    if config.fix_mistral_regex and tokens >= FEWEST_TOKENS_TO_FIX:
        in_json["fix_mistral_regex"] = pipeline.name == "tekken"
    for setting, value in in_json.items():
        stated = getattr(config, setting)
        if (defaults.get(setting, value) if stated is None else stated) != value:
            subject = f"the default of {setting}" if stated is None else setting
            raise DataError(
                f"{subject} in tokenizer_config.json contradicts tokenizer.json. Correct the one "
                "that the model was not trained with"
            )

"""The table of keys: for each, its type, its default and what a change of it does in llama.cpp.

`--set` takes a new key's type from here, and verify all that it knows of a key. A key that has no
row may be read in any way, so verify lets no change of it pass.

A name that starts with a dot follows the architecture's, as in `llama.block_count`. A row may have
several names. What a row works out may depend only on the rows above it.
"""

import re
from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from q8codec.files.gguf.schema import ValueType
from q8codec.llama_cpp import readings
from q8codec.llama_cpp.key_types import KeyType
from q8codec.llama_cpp.vocabulary import KINDS, NO_TOKENIZER, PREFIX, TOKENS

if TYPE_CHECKING:
    from q8codec.llama_cpp.loaded import Loaded

# The architectures whose code the hyperparameters' rows were held against. In any other, those rows
# give only a type.
ARCHITECTURES = (
    "llama", "smollm3", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "gemma3", "gemma4",
    "gemma-embedding", "gpt2", "phi3", "bert",
)  # fmt: skip
# Beside the architecture's own, where llama.cpp looks for keys. The last three came after b9222.
NAMESPACES = (
    "general", "tokenizer", "adapter", "split", "clip", "xielu", "dflash", "lilicorr", "prism",
)  # fmt: skip

TEXT, FLAG = KeyType(ValueType.STRING), KeyType(ValueType.BOOL)
U32, I32, F32 = KeyType(ValueType.U32), KeyType(ValueType.I32), KeyType(ValueType.F32)
TEXTS, FLAGS = KeyType(ValueType.STRING, True), KeyType(ValueType.BOOL, True)
I32S, F32S = KeyType(ValueType.I32, True), KeyType(ValueType.F32, True)
U8S, I8S = KeyType(ValueType.U8, True), KeyType(ValueType.I8, True)
BY_LAYER = (I32S, KeyType(ValueType.U32, True))
ANY = [KeyType(item, is_array) for item in ValueType for is_array in (False, True)]
NEEDED = object()  # the default of a key that llama.cpp cannot do without


class Key(NamedTuple):
    type: KeyType
    default: object = None  # what an absent key is taken to be, or a function that gives it
    # What another value would change, or None for a key that is loaded but never used.
    # A function compares the two models itself, and gives None if they behave alike.
    effect: "str | Callable[[Loaded, Loaded], str | None] | None" = None
    used_if: "Callable[[Loaded], bool] | None" = None
    reading: "Callable[[Loaded], object] | None" = None  # where several values come to the same
    other_types: Collection[KeyType] = ()  # that llama.cpp loads too
    values: Collection[str] | None = None  # the only texts with which it loads the file
    only_in: Collection[str] | None = None  # the architectures that look at it, if not all do
    shares_with: str | None = None  # another key that the reading depends on

    def takes(self, kind: KeyType) -> bool:
        return kind == self.type or kind in self.other_types


def _by_kind(otherwise: object = None, **defaults: object) -> "Callable[[Loaded], object]":
    """A default for each kind of tokenizer."""
    return lambda model: defaults.get(model.kind, otherwise)


def _in_kinds(*kinds: str) -> "Callable[[Loaded], bool]":
    """Nothing is known here of the rarer kinds of tokenizer, so they may use any key."""
    usual = ("llama", "gpt2", "gemma4", "bert", "t5")
    return lambda model: model.kind in kinds or model.kind not in usual


def _not_in(*architectures: str) -> "Callable[[Loaded], bool]":
    return lambda model: model.architecture not in architectures


def unread(kind: KeyType) -> Key:
    """A key that llama.cpp at most prints, so that any type will do."""
    return Key(kind, other_types=ANY)


def _under(prefix: str, rows: Mapping[str, Key]) -> dict[str, Key]:
    return {prefix + name: row for names, row in rows.items() for name in names.split()}


def _sampling(name: str, default: float) -> dict[str, Key]:
    key, kind = f"general.sampling.{name}", I32 if isinstance(default, int) else F32
    reading = partial(readings.sampling, key=key, default=default)
    return {key: Key(kind, default, _OTHER_SAMPLING, reading=reading, other_types=ANY)}


OTHER_MODEL = "llama.cpp would compute something else, or not load the file"
_OTHER_TOKENS = "a text would become other tokens"
_OTHER_TEXT = "llama.cpp may read or print a text in another way"
_OTHER_SAMPLING = "replies would be sampled with other settings"
_OTHER_POSITIONS = "the positions of tokens would be encoded in another way"
_CREDITS = "name author version organization description url doi uuid repo_url"
_GEMMAS, _QWEN35 = ("gemma3", "gemma4", "gemma-embedding"), ("qwen35", "qwen35moe")
_ALL_BUT_BERT = set(ARCHITECTURES) - {"bert"}
_has_rope = _not_in("gpt2", "bert")

# fmt: off
KEYS: Mapping[str, Key] = {
    **_under("general.", {
        "architecture": Key(TEXT, None, OTHER_MODEL),
        "type": Key(TEXT, "model", "the file would be taken for another kind of thing"),
        "file_type": Key(U32),
        "alignment quantization_version base_model.count dataset.count": unread(U32),
        "tags languages": unread(TEXTS),
        "author version organization finetune basename description quantized_by size_label url doi"
        " uuid repo_url license license.name license.link source.url source.doi source.uuid"
        " source.repo_url": unread(TEXT),
        "sampling.sequence": Key(TEXT, None, _OTHER_SAMPLING),
    }),
    **_under("general.base_model.0.", {_CREDITS: unread(TEXT)}),
    **_under("general.dataset.0.", {_CREDITS: unread(TEXT)}),
    **_sampling("temp", 0.8), **_sampling("top_k", 40), **_sampling("top_p", 0.95),
    **_sampling("min_p", 0.05), **_sampling("xtc_probability", 0.0),
    **_sampling("xtc_threshold", 0.1), **_sampling("penalty_last_n", 64),
    **_sampling("penalty_repeat", 1.0), **_sampling("mirostat", 0),
    **_sampling("mirostat_tau", 5.0), **_sampling("mirostat_eta", 0.1),
    "tokenizer.chat_template": Key(TEXT, None, "a conversation would become another prompt"),
    "tokenizer.chat_templates": unread(TEXTS),

    **_under(".", {
        "block_count embedding_length": Key(U32, NEEDED, OTHER_MODEL),
        "context_length": Key(U32, NEEDED, "llama.cpp would allow texts of another length"),
        "nextn_predict_layers expert_count expert_used_count": Key(U32, 0, OTHER_MODEL),
        "feed_forward_length": Key(
            U32, lambda model: None if model.architecture.endswith("moe") else NEEDED, OTHER_MODEL,
            other_types=BY_LAYER,
        ),
        "expert_feed_forward_length": Key(
            U32, None, OTHER_MODEL, other_types=BY_LAYER,
            only_in=("qwen3moe", "qwen35moe", "gemma4"),
        ),
        "full_attention_interval": Key(U32, 4, OTHER_MODEL, only_in=_QWEN35),
        "final_logit_softcapping": Key(F32, None, OTHER_MODEL, only_in=("gemma3", "gemma4")),
        "logit_scale attn_logit_softcapping attention.scale": unread(F32),
        "pooling_type": Key(U32, 0, "an embedding would be pooled in another way"),
        "classifier.output_labels": Key(
            TEXTS, None, "the scores would be those of other labels", readings.is_reranker
        ),
    }),
    **_under(".attention.", {
        "causal": Key(FLAG, True, OTHER_MODEL, _not_in("gemma-embedding")),
        "head_count": Key(U32, NEEDED, OTHER_MODEL, other_types=BY_LAYER),
        "head_count_kv": Key(
            U32, lambda model: model[".attention.head_count"], OTHER_MODEL, other_types=BY_LAYER
        ),
        "key_length value_length": Key(U32, readings.head_size, OTHER_MODEL),
        "layer_norm_epsilon": Key(F32, NEEDED, OTHER_MODEL, only_in=("gpt2", "bert")),
        "layer_norm_rms_epsilon": Key(
            F32, NEEDED, OTHER_MODEL, only_in=_ALL_BUT_BERT - {"gpt2"}
        ),
        "sliding_window": Key(
            U32, None, "attention would span another window", _not_in("phi3"),
            only_in=(*_GEMMAS, "phi3"),
        ),
        "sliding_window_pattern": Key(
            U32, lambda model: None if model.architecture == "gemma4" else 6, OTHER_MODEL,
            other_types=(FLAGS, *BY_LAYER), only_in=_GEMMAS,
        ),
        "rope_pattern": unread(FLAGS),
        "recurrent_layers": Key(
            FLAGS, readings.recurrent_layers, OTHER_MODEL, other_types=BY_LAYER, only_in=_QWEN35
        ),
    }),
    **_under(".rope.", {
        "dimension_count": Key(
            U32, lambda model: model[".attention.key_length"], _OTHER_POSITIONS, _has_rope
        ),
        "freq_base": Key(F32, 10_000, _OTHER_POSITIONS, _has_rope),
        "freq_base_swa": Key(F32, 10_000, _OTHER_POSITIONS, only_in=_GEMMAS),
        "scaling.type": Key(
            TEXT, "linear", _OTHER_POSITIONS, _has_rope, readings.rope_scaling,
            values=("none", "linear", "yarn", "longrope"),
        ),
        "scaling.factor": Key(
            F32, 1, _OTHER_POSITIONS, _has_rope, readings.rope_factor,
            shares_with=".rope.scaling.type",
        ),
        "scaling.attn_factor": Key(F32, 1, _OTHER_POSITIONS, _has_rope),
        "scaling.original_context_length": Key(
            U32, lambda model: model[".context_length"], _OTHER_POSITIONS, readings.extends_context
        ),
        "scaling.finetuned": Key(FLAG),
        "scaling.yarn_beta_fast scaling.yarn_beta_slow scaling.yarn_attn_factor"
        " scaling.yarn_ext_factor scaling.yarn_log_multiplier": unread(F32),
    }),

    **_under(PREFIX, {
        "model": Key(TEXT, None, "llama.cpp would use another kind of tokenizer", values=KINDS),
        "pre": Key(TEXT, "default", readings.other_splitting, _in_kinds("gpt2")),
        "tokens": Key(TEXTS, None, "tokens would stand for other text", reading=readings.tokens),
        "token_type": Key(
            I32S, None, "other tokens would be found whole in a prompt, or hidden in a reply",
            reading=readings.token_types,
        ),
        "token_type_count": Key(U32, 0, OTHER_MODEL, _not_in(*_ALL_BUT_BERT)),
        "scores": Key(F32S, None, _OTHER_TOKENS, _in_kinds("llama", "t5"), readings.scores, [I32S]),
        "merges": Key(TEXTS, None, _OTHER_TOKENS, _in_kinds("gpt2", "gemma4")),
        "precompiled_charsmap": Key(U8S, None, _OTHER_TOKENS, _in_kinds("t5"), other_types=[I8S]),
        "add_space_prefix": Key(
            FLAG, _by_kind(False, llama=True),
            "spaces would differ before a text and after special tokens",
        ),
        "metaspace.prepend_scheme": Key(
            TEXT, "never", _OTHER_TOKENS, _in_kinds("gpt2", "gemma4"),
            values=("never", "first", "always"),
        ),
        "remove_extra_whitespaces normalizer.nfc": Key(FLAG, False, _OTHER_TOKENS, _in_kinds("t5")),
        "clean_spaces": Key(FLAG, None, readings.other_cleaning),
        "normalizer.lowercase": Key(
            FLAG, _by_kind(bert=True), "capitals would become other tokens", _in_kinds("bert")
        ),
        "normalizer.strip_accents": Key(
            FLAG, lambda model: model[f"{PREFIX}normalizer.lowercase"],
            "letters with accents would become other tokens", _in_kinds("bert"),
        ),
        "unknown_token_id": Key(
            U32, _by_kind(bert=100, t5=2), "an unknown word would become another token",
            _in_kinds("bert", "t5"),
        ),
        "bos_token_id": Key(
            U32, _by_kind(llama=1, gpt2=11, bert=101),
            "another token would stand for the start of a text",
        ),
        "add_bos_token": Key(
            FLAG, readings.adds_bos_unless_told, "a text would start with another token",
            reading=readings.adds_bos, shares_with=f"{PREFIX}pre",
        ),
        "add_eos_token": Key(
            FLAG, _by_kind(False, t5=True), "a text would end with another token",
            # BERT's tokenizer always ends a text with its separator. Only a pair heeds this.
            lambda model: model.kind != "bert" or readings.is_reranker(model),
        ),
        "add_sep_token": Key(
            FLAG, readings.adds_separator_unless_told,
            "a query and a document would be joined by other tokens", readings.is_reranker,
            shares_with=f"{PREFIX}pre",
        ),
        "seperator_token_id": Key(
            U32, _by_kind(bert=102), "another token would close a text",
            lambda model: model.kind == "bert" or bool(model.reading(f"{PREFIX}add_sep_token")),
        ),
        "eos_token_id": Key(U32, readings.eos_unless_told, readings.other_eos),
        "eot_token_id": Key(U32, None, readings.other_ends, shares_with=f"{PREFIX}eom_token_id"),
        "eom_token_id": Key(U32, None, readings.other_ends),
        "fim_pre_token_id fim_suf_token_id fim_mid_token_id fim_pad_token_id fim_rep_token_id"
        " fim_sep_token_id": Key(U32, None, _OTHER_TEXT),
        "mask_token_id": Key(U32, None, _OTHER_TEXT, _not_in(*ARCHITECTURES)),
        "padding_token_id": Key(U32),
        "cls_token_id": unread(U32),
        "suppress_tokens": Key(I32S, [], "other tokens would be kept out of replies"),
    }),
    ".vocab_size": Key(
        U32, lambda model: model.length(TOKENS), OTHER_MODEL,
        lambda model: model.kind in NO_TOKENIZER or TOKENS not in model.keys,
    ),
    "general.name": Key(
        TEXT, None,
        "the white space beside special tokens would differ: llama.cpp strips it if the name holds"
        " phi-3, phi3 or modern-bert",
        reading=readings.stripping_by_name,
    ),
}
# fmt: on

# For keys without a row: shell patterns, of which the first that matches counts.
_UNREAD = "general.* quantize.* split.*"
_BUT_READ = "general.sampling.* general.tensor_extra*"
_TYPES = {
    "general.datasets general.tensor_extra.name": TEXTS,
    "general.*.count *_token_id *context_length": U32,
    "general.sampling.*": F32,
    "general.* tokenizer.ggml.*_scheme": TEXT,
    "tokenizer.ggml.add_* tokenizer.ggml.normalizer.* *.causal *.use_parallel_residual"
    " *.expert_weights_norm": FLAG,
    "*[._]factor *[._]scale *[._]epsilon *_softcapping *.freq_base* *.max_alibi_bias *.clamp_kqv"
    " *.scaling.alpha": F32,
}


def _matches(key: str, patterns: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns.split())


def name_in_table(key: str, architecture: str) -> str:
    """One of a numbered or named series of keys has the row of the first."""
    key = re.sub(r"^(general\.(base_model|dataset)\.)\d+", r"\g<1>0", key)
    key = re.sub(r"^(tokenizer\.chat_template)\..+", r"\1", key)
    return key.removeprefix(architecture) if key.startswith(f"{architecture}.") else key


def listed_keys(architecture: str) -> list[str]:
    own = [architecture + name for name in KEYS if name.startswith(".") and architecture]
    return [name for name in KEYS if not name.startswith(".")] + own


def is_descriptive(key: str) -> bool:
    """Whether a key that has no row only tells people about the file."""
    return _matches(key, _UNREAD) and not _matches(key, _BUT_READ)


def standard_type(key: str) -> KeyType | None:
    """The type that a new key should have, where the look of its value could mislead."""
    if row := KEYS.get(name_in_table(key, "")) or KEYS.get("." + key.partition(".")[2]):
        return row.type
    return next((kind for patterns, kind in _TYPES.items() if _matches(key, patterns)), None)

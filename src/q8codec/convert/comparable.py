"""Which keys of a GGUF its Hugging Face source decides, whichever converter made it.

Each function takes the keys that q8codec would write and those that the GGUF has. It gives what
the GGUF must hold, in the GGUF's own spelling wherever that means the same to llama.cpp.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from q8codec.convert.config import Config
from q8codec.convert.family import Family
from q8codec.convert.tokenizer.pipelines import PIPELINES
from q8codec.convert.tokenizer.schema import TokenType
from q8codec.files.gguf.metadata import entries_of, stored
from q8codec.files.gguf.schema import ARCHITECTURE_KEY, LITTLE

_TOKENS, _TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
_SCORES, _LOWERCASE = "tokenizer.ggml.scores", "tokenizer.ggml.normalizer.lowercase"
_DECIDED = {"tokenizer.chat_template", "tokenizer.ggml.bos_token_id", "tokenizer.ggml.eos_token_id"}
_KIND, _SPLITTER = "tokenizer.ggml.model", "tokenizer.ggml.pre"
_KNOWN_SPLITTERS = {pipeline.name for pipeline in PIPELINES.values()}
_SENTENCEPIECE_KINDS = ("llama", "gemma4")  # by scores or by merges
_LLAMA_IDS = ("tokenizer.ggml.bos_token_id", 1), ("tokenizer.ggml.eos_token_id", 2)  # the defaults
# The model is the same with or without these.
_OPTIONAL = ("vocab_size", "attention.recurrent_layers", "attention.rope_pattern")
_HARMLESS = (*_OPTIONAL, "pooling_type", "classifier.output_labels", "rope.scaling.yarn_")


def _implied(config: Config) -> dict[str, int]:
    """What llama.cpp takes a key to be when it is absent."""
    heads = config.count("num_attention_heads")
    return {
        "attention.head_count_kv": heads,
        "attention.key_length": config.count("hidden_size") // heads,
        "attention.value_length": config.count("hidden_size") // heads,
        "rope.dimension_count": config.count("head_dim"),
        "rope.freq_base": 10_000,
        "rope.freq_base_swa": 10_000,
    }


def comparable_hyperparameters(
    family: Family, config: Config, ours: Mapping[str, Any], theirs: Mapping[str, Any]
) -> tuple[dict[str, Any], set[str]]:
    """Also gives the GGUF's keys that are no fault although q8codec would not write them."""
    prefix, implied = f"{family.architecture}.", _implied(config)
    expected: dict[str, Any] = {ARCHITECTURE_KEY: family.architecture}
    for key, value in ours.items():
        name, found = key.removeprefix(prefix), theirs.get(key)
        if found is None and (name in _OPTIONAL or implied.get(name) == value):
            continue
        if isinstance(found, list) and not isinstance(value, list):  # one for each layer
            value = [value] * config.count("num_hidden_layers")
        if name == "context_length" and found == config.count("max_position_embeddings"):
            value = int(found)  # not cut to a sliding window
        expected[key] = value

    def is_harmless(key: str) -> bool:
        name = key.removeprefix(prefix)
        return name == key or name.startswith(_HARMLESS) or implied.get(name) == theirs[key]

    return expected, set(filter(is_harmless, theirs))


def _as_spelled_in(theirs: object, tokens: list[str], types: list[int]) -> list[str]:
    """Converters name padding, and spell an added token's spaces, in their own ways."""
    if not isinstance(theirs, list) or len(theirs) != len(tokens):
        return tokens
    return [
        other if kind == TokenType.UNUSED or str(other) == token.replace("▁", " ") else token
        for token, other, kind in zip(tokens, theirs, types, strict=True)
    ]


def _switches(keys: Mapping[str, Any]) -> dict[str, object]:
    """The flags that change a text's tokens, with llama.cpp's defaults. None is not known."""
    kind, splitter = keys.get(_KIND), keys.get(_SPLITTER)
    if kind == "bert":
        defaults = {"lowercase": True, "strip_accents": keys.get(_LOWERCASE, True)}
        prefix = "tokenizer.ggml.normalizer."
    else:
        defaults = {"add_bos_token": None, "add_eos_token": False}
        if kind in _SENTENCEPIECE_KINDS:
            defaults["add_bos_token"] = True
        elif splitter in tuple(_KNOWN_SPLITTERS):
            defaults["add_bos_token"] = splitter in ("llama-bpe", "tekken")
        if kind == "llama":
            defaults["add_space_prefix"] = True
        prefix = "tokenizer.ggml."
    found = {prefix + name: keys.get(prefix + name, value) for name, value in defaults.items()}
    if kind == "gemma4":  # whatever the file says
        found[f"{prefix}add_bos_token"] = True
    return found


def _token_faults(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Iterator[str]:
    """Converters give special tokens their own types and scores, but agree on ordinary ones."""
    lists = {}
    for key in ours.keys() & {_TYPES, _SCORES}:
        found = theirs.get(key)
        if isinstance(found, list) and len(found) == len(ours[key]):
            lists[key] = zip(ours[_TYPES].tolist(), ours[key].tolist(), found, strict=True)
        else:
            yield key
    normal, unused = TokenType.NORMAL, TokenType.UNUSED
    types, scores = lists.get(_TYPES, ()), lists.get(_SCORES, ())
    if any(kind != unused and (kind == normal) != (other == normal) for kind, _, other in types):
        yield _TYPES
    if any(kind == normal and score != other for kind, score, other in scores):
        yield _SCORES


def comparable_tokenizer(
    ours: Mapping[str, Any], theirs: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Also gives the keys that differ without being a fault."""
    entries = {key: stored(value, LITTLE) for key, value in entries_of(theirs).items()}
    expected: dict[str, Any] = {}
    differing, decided, kinds = [], set(_DECIDED), (ours[_KIND], theirs.get(_KIND))
    if kinds[0] == kinds[1] or not all(kind in _SENTENCEPIECE_KINDS for kind in kinds):
        decided |= {_KIND, "tokenizer.ggml.merges"}
    # A way of splitting text has several names, so only one that we know can be told wrong.
    if kinds[0] == "gpt2" and theirs.get(_SPLITTER) in (None, *_KNOWN_SPLITTERS):
        decided.add(_SPLITTER)
    if _TYPES not in theirs:  # without it, no token is a control token
        decided.add(_TYPES)
    if kinds[0] == kinds[1]:
        decided.update(_token_faults(ours, theirs))
    found = _switches(theirs)
    decided |= {key for key, on in _switches(ours).items() if found.get(key) not in (None, on)}
    if kinds[0] == "bert":  # llama.cpp has defaults for BERT's, on which its converter relies
        decided -= _DECIDED - theirs.keys()
    if kinds[1] == "llama":
        decided -= {key for key, id in _LLAMA_IDS if key not in theirs and ours.get(key) == id}
    for key in filter(lambda key: key.startswith("tokenizer."), ours):
        entry = stored(ours[key], LITTLE)
        if key in entries and entries[key].data == entry.data:
            expected[key] = entry
        elif key == _TOKENS:
            types = stored(ours[_TYPES], LITTLE).decode()
            expected[key] = _as_spelled_in(theirs.get(key), entry.decode(), types)
        elif key in decided:
            expected[key] = entry
        else:
            differing.append(key)
    differing += [key for key in theirs if key.startswith("tokenizer.") and key not in ours]
    return expected, differing

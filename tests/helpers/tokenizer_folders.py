"""Hugging Face tokenizer folders for tests, written by the `tokenizers` and protobuf libraries.

`tiny` needs nothing installed. `rebuild` gives a family's real vocabulary, taken from the
ggml-vocab files of llama.cpp's source, for the families whose own files need a licence or a token.
"""

import functools
import json
import re
from contextlib import contextmanager
from typing import NamedTuple

from sentencepiece import SentencePieceNormalizer
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

import q8codec
from llama_cpp import installed
from q8codec.convert.tokenizer import tokenizer_metadata
from q8codec.files.gguf.metadata import stored
from q8codec.files.gguf.schema import LITTLE
from q8codec.storage.folders import LocalFolder
from support import rewrite

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
SPACE_STEPS = {
    "always": ([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")], None),
    "first": ([], splitters.Metaspace(prepend_scheme="first", split=False)),
    "where-missing": ([], splitters.Metaspace(prepend_scheme="always", split=False)),
    "never": ([normalizers.Replace(" ", "▁")], splitters.Split(" ", "merged_with_previous")),
}


def write_json(path, content):
    rewrite(path, json.dumps(content).encode())


@contextmanager
def editing(path):
    content = json.loads(path.read_bytes()) if path.exists() else {}
    yield content
    write_json(path, content)


def _converted(folder, architecture, **arguments):
    config = json.loads((folder / "config.json").read_bytes())
    arguments = {"vocabulary_size": config["vocab_size"], "config": config} | arguments
    return tokenizer_metadata(LocalFolder(folder), architecture=architecture, **arguments)


def metadata_of(folder, architecture="llama", **arguments):
    return _converted(folder, architecture, **arguments).metadata


def notes_of(folder, architecture="llama", **arguments):
    return _converted(folder, architecture, **arguments).notes


def plain(metadata):
    """Decoded values, under keys without "tokenizer.ggml."."""
    values = {key: stored(value, LITTLE).decode() for key, value in metadata.items()}
    return {key.removeprefix("tokenizer.").removeprefix("ggml."): values[key] for key in values}


def numbered(tokens):
    return {token: id for id, token in enumerate(tokens)}


def byte_level(tokens, merges, regex=None, *, how=("isolated", False), nfc=False, **flags):
    tokenizer = Tokenizer(models.BPE(numbered(tokens), merges, **flags))
    steps = [splitters.Split(Regex(regex), *how)] if regex else []
    steps.append(splitters.ByteLevel(add_prefix_space=False, use_regex=not regex))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitters.Sequence(steps), decoders.ByteLevel()
    if nfc:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def byte_fallback(tokens, merges, prefix):
    tokenizer = Tokenizer(
        models.BPE(numbered(tokens), merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    steps, tokenizer.pre_tokenizer = SPACE_STEPS[prefix]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer


@functools.cache
def character_map(rule="nmt_nfkc"):
    """One of SentencePiece's own. XLM-RoBERTa has an early version of the default."""
    spec = SentencePieceNormalizer(rule_name=rule).serialized_model_proto()
    return ModelProto.FromString(spec).normalizer_spec.precompiled_charsmap


def unigram(pieces):
    scored = [(text, 0.0) for text in ROBERTA_ROLES.values()]
    scored += [(text, -2 - rank / 8) for rank, text in enumerate(pieces)]
    tokenizer = Tokenizer(models.Unigram(scored, unk_id=3))
    tokenizer.normalizer = normalizers.Precompiled(character_map())
    tokenizer.pre_tokenizer = splitters.Sequence(
        [splitters.WhitespaceSplit(), splitters.Metaspace()]
    )
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def merges_by_score(tokens, scores):
    """Every cut of every token, in the order that transformers gives them."""
    ids = numbered(tokens)
    cuts = [
        (-score, -at, at - len(token), token[:at], token[at:])
        for token, score in zip(tokens, scores, strict=True)
        for at in range(1, len(token))
        if token[:at] in ids and token[at:] in ids
    ]
    return [cut[-2:] for cut in sorted(cuts)]


def write_pieces(folder, tokens, scores, types, *, prefix=True):
    model = ModelProto()
    for token, score, kind in zip(tokens, scores, types, strict=True):
        model.pieces.add(piece=token, score=score, type=kind)
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = TrainerSpec.BPE, True
    spec = model.normalizer_spec
    spec.name, spec.add_dummy_prefix, spec.remove_extra_whitespaces = "identity", prefix, False
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())


def save(folder, tokenizer, *, around="$A", pair=None, size=None, **settings):
    """`around` and `pair` are the post-processor's. `settings` go in tokenizer_config.json."""
    named = [text for key, text in settings.items() if key.endswith("_token")]
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([text for text in named if text not in known])
    framing = {text for text in f"{around} {pair or ''}".split() if not text.startswith("$")}
    special = [(text, tokenizer.token_to_id(text)) for text in sorted(framing)]
    tokenizer.post_processor = processors.TemplateProcessing(around, pair, special)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings["added_tokens_decoder"] = {
        id: token.__getstate__() for id, token in tokenizer.get_added_tokens_decoder().items()
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | settings
    write_json(folder / "tokenizer_config.json", settings)
    write_json(folder / "config.json", {"vocab_size": size or tokenizer.get_vocab_size()})
    return folder


ROBERTA_ROLES = {
    "bos_token": "<s>",
    "pad_token": "<pad>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
}
ROBERTA_FRAME = {"around": "<s> $A </s>", "pair": "<s> $A </s> </s> $B </s>"}
LLAMA_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
TINY_KINDS = ("byte-level", "roberta", "wordpiece", "unigram", "tokenizer.model", *SPACE_STEPS)


def tiny(kind, folder, *, added=(), size=320, **settings):
    """About 300 tokens, of one of `TINY_KINDS`, in which "hello" is a word."""
    folder.mkdir(exist_ok=True)
    letters, words = list("abcdefghijklmnopqrstuvwxyz"), ["he", "ll", "hell", "hello"]
    tokens = [*sorted(splitters.ByteLevel.alphabet()), *words, "Ġhello"]
    merges = [("h", "e"), ("l", "l"), ("he", "ll"), ("hell", "o"), ("Ġ", "hello")]
    if kind == "byte-level":
        tokenizer, settings = byte_level(tokens, merges), {"eos_token": "<|stop|>"} | settings
        tokenizer.add_special_tokens(["<|stop|>"])
    elif kind == "roberta":
        tokenizer = byte_level([*ROBERTA_ROLES.values(), *tokens], merges)
        settings = ROBERTA_ROLES | ROBERTA_FRAME | settings
    elif kind == "unigram":
        tokenizer = unigram([*words, "▁hello", "▁", *letters])
        settings = ROBERTA_ROLES | ROBERTA_FRAME | settings
    elif kind == "wordpiece":
        roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep")}
        tokens = [*roles.values(), *letters, *(f"##{letter}" for letter in letters), "hello"]
        tokenizer = Tokenizer(models.WordPiece(numbered(tokens), unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = splitters.BertPreTokenizer()
        settings = (
            roles | {"around": "[CLS] $A [SEP]", "pair": "[CLS] $A [SEP] $B:1 [SEP]"} | settings
        )
    else:
        pieces = [*words, "▁hello", "▁", *letters]
        tokens = ["<unk>", "<s>", "</s>", *BYTE_TOKENS, *pieces]
        scores = [0.0] * 259 + [-1.0 - rank for rank in range(len(pieces))]
        prefix = "always" if kind == "tokenizer.model" else kind
        tokenizer = byte_fallback(tokens, merges_by_score(tokens, scores), prefix)
        settings = LLAMA_ROLES | {"around": "<s> $A"} | settings
    tokenizer.add_tokens(list(added))
    save(folder, tokenizer, size=size, **settings)
    if kind == "tokenizer.model":
        types = [UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * len(pieces)
        write_pieces(folder, tokens, scores, types)
        (folder / "tokenizer.json").unlink()
    return folder


class Vocabulary(NamedTuple):
    tokens: list
    types: list
    scores: list
    merges: list

    def of_type(self, *types):
        pairs = zip(self.tokens, self.types, strict=True)
        return [token for token, kind in pairs if kind in types]


def _vocabulary(name):
    with q8codec.open_gguf(installed(f"newer/models/ggml-vocab-{name}.gguf")) as file:
        tokens, types, scores, merges = (
            file.metadata.get(f"tokenizer.ggml.{key}", [])
            for key in ("tokens", "token_type", "scores", "merges")
        )
    return Vocabulary(tokens, types, scores, [tuple(merge.split(" ")) for merge in merges])


def recorded_tokens(name):
    """llama.cpp's test strings, each with the ids that the family's real tokenizer gave."""
    texts, ids = (
        installed(f"newer/models/ggml-vocab-{name}.gguf.{end}").read_bytes().decode()
        for end in ("inp", "out")
    )
    lines = [list(map(int, line.split())) for line in ids.splitlines()]
    separator = "\n__ggml_vocab_test__\n"
    return list(zip(texts.removesuffix(separator).split(separator), lines, strict=True))


def original_regex(name):
    """The expression of a family's tokenizer.json, which llama.cpp quotes in a comment."""
    source = installed("newer/src/llama-vocab.cpp").read_text("utf-8")
    quoted = re.search(rf'case LLAMA_VOCAB_PRE_TYPE_{name}:.*?// ?(".*?"),?\n', source, re.S)
    return json.loads(quoted[1])


def _llama3(folder, regex="LLAMA3", **flags):
    real = _vocabulary("llama-bpe")
    tokenizer = byte_level(real.of_type(NORMAL), real.merges, original_regex(regex), **flags)
    tokenizer.add_special_tokens(real.of_type(CONTROL))
    roles = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}
    return save(folder, tokenizer, around="<|begin_of_text|> $A", **roles)


def _qwen(folder, regex):
    real = _vocabulary("qwen2")
    tokenizer = byte_level(real.of_type(NORMAL), real.merges, original_regex(regex), nfc=True)
    tokenizer.add_special_tokens(real.of_type(CONTROL))
    ordinary = ("<tool_call>", "<|fim_prefix|>", "<think>", "</think>")
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ordinary])
    roles = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    return save(folder, tokenizer, size=len(real.tokens), **roles)


def _llama2(
    folder, prefix="always", files=("tokenizer.json", "tokenizer.model"), phi3=False, **settings
):
    real = _vocabulary("llama-spm")
    tokenizer = byte_fallback(real.tokens, merges_by_score(real.tokens, real.scores), prefix)
    settings = LLAMA_ROLES | {"around": "<s> $A"} | settings
    if phi3:
        markers = _vocabulary("phi-3").of_type(CONTROL)[3:]
        tokenizer.add_special_tokens(["<|endoftext|>"])
        tokenizer.add_special_tokens([AddedToken(text, rstrip=True) for text in markers])
        tokenizer.add_tokens([AddedToken("</s>", rstrip=True, normalized=False)])
        settings = settings | {"eos_token": "<|endoftext|>", "size": 32064}
    save(folder, tokenizer, **settings)
    write_pieces(folder, real.tokens, real.scores, real.types)
    for name in {"tokenizer.json", "tokenizer.model"} - set(files):
        (folder / name).unlink()
    return folder


def _gemma(folder, version, pieces=True):
    """Gemma 3 has Gemma 4's vocabulary but for its markers, and lists white space as added."""
    real = _vocabulary("gemma-4")
    tokenizer = byte_fallback(real.tokens, real.merges, "never")
    tokenizer.add_special_tokens(real.of_type(CONTROL))
    if version == 4:
        tokenizer.add_special_tokens(real.of_type(USER_DEFINED))
    else:
        first, end = real.tokens.index("\n"), real.tokens.index("<0x00>")
        runs = [token for token in real.tokens if set(token) == {"\t"}]
        listed = dict.fromkeys(real.tokens[first:end] + runs)
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in listed])
        tokenizer.add_special_tokens(["<image_soft_token>"])
        types = [
            UNKNOWN if token == "<unk>" else USER_DEFINED if token in listed else kind
            for token, kind in zip(real.tokens, real.types, strict=True)
        ]
        scores = [-float(id) * (kind == NORMAL) for id, kind in enumerate(types)]
        if pieces:
            write_pieces(folder, real.tokens, scores, types, prefix=False)
    roles = {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad")}
    extra = {"extra_special_tokens": real.of_type(CONTROL)[4:]}
    return save(folder, tokenizer, around="<bos> $A", size=len(real.tokens), **roles, **extra)


class Family(NamedTuple):
    write: object
    architecture: str = "llama"
    recorded: str | None = None  # the name of its test strings


def _with(write, *arguments, **keywords):
    return lambda folder: write(folder, *arguments, **keywords)


CHAT = "{{ bos_token }} [INST]"
# Mistral's, Tekken's, Phi-4's and Qwen3.5's vocabularies are not among llama.cpp's files, so
# their steps run over the nearest vocabulary that is.
FAMILIES = {
    "llama-2": Family(_llama2, recorded="llama-spm"),
    "llama-2-model": Family(_with(_llama2, files=["tokenizer.model"]), recorded="llama-spm"),
    "llama-2-json": Family(_with(_llama2, files=["tokenizer.json"]), recorded="llama-spm"),
    "mistral": Family(_with(_llama2, "first", chat_template=CHAT)),
    "phi-3.5": Family(
        _with(_llama2, "first", ["tokenizer.json"], phi3=True, around="$A", chat_template=CHAT),
        "phi3",
    ),
    "mistral-base": Family(_with(_llama2, "first"), recorded="llama-spm"),
    "phi-3": Family(_with(_llama2, phi3=True), "phi3", "phi-3"),
    "llama-3": Family(_with(_llama3, ignore_merges=True), recorded="llama-bpe"),
    "tekken": Family(_with(_llama3, "TEKKEN", ignore_merges=True)),
    "phi-4": Family(_with(_llama3, how=("removed", True)), "phi3"),
    "phi-4-mini": Family(_with(_llama3, "GPT4O", how=("removed", True)), "phi3"),
    "o200k-whole-words": Family(_with(_llama3, "GPT4O", ignore_merges=True)),
    "qwen2": Family(_with(_qwen, "QWEN2"), "qwen2", "qwen2"),
    "qwen3.5": Family(_with(_qwen, "QWEN35"), "qwen35", "qwen35"),
    "gemma-3": Family(_with(_gemma, 3), "gemma3"),
    "gemma-3-json": Family(_with(_gemma, 3, pieces=False), "gemma3"),
    "gemma-4": Family(_with(_gemma, 4), "gemma4", "gemma-4"),
}


def rebuild(family, folder):
    folder.mkdir(exist_ok=True)
    return FAMILIES[family].write(folder)


# Patterns for every file that is read. No model has them all.
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)

"""Recognises a tokenizer by what tokenizer.json says that it does, whatever its vocabulary.

llama.cpp does not read these steps. It has a fixed set of them, each under a name, so a
tokenizer converts only if its steps are a row of `PIPELINES`.
"""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from q8codec.convert.tokenizer.schema import LONGEST_WORD, Algorithm, Step, TokenizerJson
from q8codec.errors import DataError

SPACE = "▁"  # how SentencePiece writes a space


class Kind(Enum):
    BYTE_LEVEL = auto()
    SENTENCEPIECE = auto()
    WORDPIECE = auto()
    UNIGRAM = auto()


class Prefix(Enum):
    """Where a SentencePiece tokenizer puts a space of its own."""

    NEVER = auto()
    FIRST = auto()  # at the start of the text, unless one is there
    WHERE_MISSING = auto()  # there and after each added token, unless one is there
    ALWAYS = auto()
    EACH_WORD = auto()  # in place of any white space before it


class Pipeline(NamedTuple):
    kind: Kind
    name: str = "default"  # tokenizer.ggml.pre
    prefix: Prefix = Prefix.NEVER
    normalizes_spaces: bool = False
    composes: bool = False  # to Unicode's NFC
    lowercases: bool = False
    strips_accents: bool = False
    keeps_last_space: bool = False  # as a token, though it drops others


def _split(*alternatives: str) -> str:
    return f"Split({'|'.join(alternatives)})"


_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")

GPT2 = _split(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+", _SIGNS, r"\s+(?!\S)|\s+")
LLAMA3 = _split(_ENDING, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SIGNS + r"[\r\n]*", _BLANKS)
QWEN2 = _split(_ENDING, _LEAD + r"\p{L}+", r"\p{N}", _SIGNS + r"[\r\n]*", _BLANKS)
QWEN35 = _split(
    _ENDING, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _BLANKS
)
TEKKEN = _split(*_CASED_WORDS, r"\p{N}", _SIGNS + r"[\r\n/]*", _BLANKS)
O200K = _split(
    *(f"{word}{_ENDING}?" for word in _CASED_WORDS), r"\p{N}{1,3}", _SIGNS + r"[\r\n/]*", _BLANKS
)

_BYTES = ("ByteLevel", "BPE")
_BYTES_OR_WHOLE_WORDS = ("ByteLevel", "BPE(ignore_merges)")
_PIECES = "BPE(byte_fallback)"
_MARK_SPACES = f"Replace(' ', '{SPACE}')"
_WORDS = ("BertPreTokenizer", "WordPiece(prefix '##')")
_SCORED_WORDS = (f"Metaspace('{SPACE}', always, split)", "Unigram")


def _byte_level(name: str, *, composes: bool = False) -> Pipeline:
    return Pipeline(Kind.BYTE_LEVEL, name, composes=composes)


def _sentencepiece(prefix: Prefix, *, normalizes_spaces: bool = False) -> Pipeline:
    return Pipeline(Kind.SENTENCEPIECE, prefix=prefix, normalizes_spaces=normalizes_spaces)


def _wordpiece(*, lowercases: bool = False, strips_accents: bool = False) -> Pipeline:
    return Pipeline(Kind.WORDPIECE, lowercases=lowercases, strips_accents=strips_accents)


_GEMMA = _sentencepiece(Prefix.NEVER, normalizes_spaces=True)
_XLM_ROBERTA = Pipeline(Kind.UNIGRAM, prefix=Prefix.EACH_WORD)

PIPELINES: dict[tuple[str, ...], Pipeline] = {
    (GPT2, *_BYTES): _byte_level("gpt-2"),
    ("Digits(individual)", GPT2, *_BYTES): _byte_level("smollm"),
    (LLAMA3, *_BYTES_OR_WHOLE_WORDS): _byte_level("llama-bpe"),
    (LLAMA3, *_BYTES): _byte_level("dbrx"),  # Phi-4
    (O200K, *_BYTES): _byte_level("gpt-4o"),  # Phi-4-mini
    (O200K, *_BYTES_OR_WHOLE_WORDS): _byte_level("inkling2"),
    (TEKKEN, *_BYTES_OR_WHOLE_WORDS): _byte_level("tekken"),
    (QWEN2, *_BYTES): _byte_level("qwen2"),
    (QWEN35, *_BYTES): _byte_level("qwen35"),
    ("NFC", QWEN2, *_BYTES): _byte_level("qwen2", composes=True),
    ("NFC", QWEN35, *_BYTES): _byte_level("qwen35", composes=True),
    # Llama 2, Mistral, Mixtral and Phi-3, as different versions of transformers save them
    (f"Prepend('{SPACE}')", _MARK_SPACES, _PIECES): _sentencepiece(
        Prefix.ALWAYS, normalizes_spaces=True
    ),
    (f"Metaspace('{SPACE}', always)", _PIECES): _sentencepiece(Prefix.WHERE_MISSING),
    (f"Metaspace('{SPACE}', first)", _PIECES): _sentencepiece(Prefix.FIRST),
    (f"Metaspace('{SPACE}', never)", _PIECES): _sentencepiece(Prefix.NEVER),
    (_MARK_SPACES, _PIECES): _GEMMA,
    (_MARK_SPACES, "Split(' ', MergedWithPrevious)", _PIECES): _GEMMA,  # no space is left to split
    ("BertNormalizer", *_WORDS): _wordpiece(),
    ("BertNormalizer(lowercase)", *_WORDS): _wordpiece(lowercases=True),
    ("BertNormalizer(strip_accents)", *_WORDS): _wordpiece(strips_accents=True),
    ("BertNormalizer(lowercase, strip_accents)", *_WORDS): _wordpiece(
        lowercases=True, strips_accents=True
    ),
    # XLM-RoBERTa, as different versions of transformers save it. Version 5 loads each as the first.
    ("Precompiled", "WhitespaceSplit", *_SCORED_WORDS): _XLM_ROBERTA,
    ("Precompiled", "Replace( {2,}, ' ')", *_SCORED_WORDS): _XLM_ROBERTA._replace(
        keeps_last_space=True
    ),
    ("Precompiled", "Strip(right)", f"Replace( {{2,}}, '{SPACE}')", *_SCORED_WORDS): _XLM_ROBERTA,
}

# The decoders that give the text which llama.cpp prints, but for a space at its start.
_UNMARK_SPACES = (f"Replace('{SPACE}', ' ')", "ByteFallback", "Fuse")
_METASPACE = (f"Metaspace('{SPACE}')",)
DECODERS: dict[Kind, list[tuple[str, ...]]] = {
    Kind.BYTE_LEVEL: [("ByteLevel",)],
    Kind.SENTENCEPIECE: [_UNMARK_SPACES, (*_UNMARK_SPACES, "Strip(' ', start 1)"), _METASPACE],
    Kind.WORDPIECE: [("WordPiece",)],
    Kind.UNIGRAM: [_METASPACE],
}


def recognise(json: TokenizerJson) -> Pipeline:
    steps = (
        *_describe(json.normalizer),
        *_describe(json.pre_tokenizer),
        _describe_model(json.model),
    )
    if steps not in PIPELINES:
        raise DataError(
            f"tokenizer.json has the steps {' + '.join(steps)!r:.700}, and q8codec knows no "
            "llama.cpp tokenizer with the same. Use the base model's tokenizer.json if the model "
            "was trained with it, or try llama.cpp's convert_hf_to_gguf.py"
        )
    return PIPELINES[steps]


def require_usual_decoder(decoder: Step | None, kind: Kind) -> None:
    steps = tuple(_describe_decoder(decoder)) if decoder else ()
    if steps and steps not in DECODERS[kind]:
        raise DataError(
            f"tokenizer.json's decoder does {' + '.join(steps)!r:.300}, and llama.cpp would print "
            f"replies by {' + '.join(DECODERS[kind][0])!r}. Use that decoder, and do the rest to "
            "each reply yourself"
        )


def _call(name: str, *details: object) -> str:
    given = ", ".join(str(detail) for detail in details if detail)
    return f"{name}({given})" if given else name


def _describe(step: Step | None) -> Iterator[str]:
    """Each step in words that hold every setting which changes the tokens, and no other."""
    if step is None:
        return
    regex, literal = step.pattern.get("Regex"), step.pattern.get("String")
    pattern = repr(literal) if regex is None else regex.replace("\r", r"\r").replace("\n", r"\n")
    match step.type:
        case "Sequence":
            for inner in step.normalizers + step.pretokenizers:
                yield from _describe(inner)
        case "ByteLevel":
            if step.use_regex:
                yield GPT2
            yield _call(step.type, step.add_prefix_space and "add_prefix_space")
        case "Split":
            # Every expression in the table matches the whole text, so these three are the same.
            keeps_matches = step.behavior == "Isolated" or (
                step.behavior == "Removed" and step.invert
            )
            how = () if keeps_matches else (step.behavior, step.invert and "invert")
            yield _call(step.type, pattern, *how)
        case "Digits":
            yield _call(step.type, step.individual_digits and "individual")
        case "Strip":
            yield _call(step.type, step.strip_left and "left", step.strip_right and "right")
        case "Prepend":
            yield _call(step.type, repr(step.prepend))
        case "Replace":
            yield _call(step.type, pattern, repr(step.content))
        case "Metaspace":
            scheme = step.prepend_scheme if step.add_prefix_space else "never"
            yield _call(step.type, repr(step.replacement), scheme, step.split and "split")
        case "BertNormalizer":
            strips_accents = step.lowercase if step.strip_accents is None else step.strip_accents
            yield _call(
                step.type,
                step.lowercase and "lowercase",
                strips_accents and "strip_accents",
                not step.clean_text and "no clean_text",
                not step.handle_chinese_chars and "no handle_chinese_chars",
            )
        case _:
            yield step.type


def _describe_decoder(step: Step) -> Iterator[str]:
    """Some decoders have the name of another step, and other settings that count."""
    match step.type:
        case "Sequence":
            for inner in step.decoders:
                yield from _describe_decoder(inner)
        case "Strip":
            ends = (step.start and f"start {step.start}", step.stop and f"stop {step.stop}")
            yield _call(step.type, repr(step.content), *ends)
        case "Metaspace":
            yield _call(step.type, repr(step.replacement))
        case "Replace":
            yield from _describe(step)
        case _:
            yield step.type


def _describe_model(model: Algorithm) -> str:
    if isinstance(model.vocab, list):
        return _call(
            "Unigram", model.byte_fallback and "byte_fallback", model.unk_id is None and "no unk_id"
        )
    prefix, suffix = model.continuing_subword_prefix, model.end_of_word_suffix
    untyped = "BPE" if len(model.merges) else "WordPiece"  # files from before 2021 name no type
    return _call(
        "Unigram(no scores)" if model.type == "Unigram" else model.type or untyped,
        model.byte_fallback and "byte_fallback",
        model.ignore_merges and "ignore_merges",
        model.dropout and "dropout",
        model.max_input_chars_per_word < LONGEST_WORD and "max_input_chars_per_word",
        prefix and f"prefix {prefix!r}",
        suffix and f"suffix {suffix!r}",
    )

"""A model's tokenizer, gathered from its files in the order of precedence of transformers."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from q8codec.convert.tokenizer.pieces import Pieces, read_pieces
from q8codec.convert.tokenizer.pipelines import Kind, Pipeline, Prefix, recognise
from q8codec.convert.tokenizer.reading import is_present, read_large_json, read_settings
from q8codec.convert.tokenizer.schema import (
    AddedToken,
    Mention,
    TokenId,
    TokenizerConfig,
    TokenizerJson,
    TokenType,
)
from q8codec.errors import DamagedFileError, DataError, FileError

ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


@dataclass
class Source:
    pipeline: Pipeline
    ids: dict[str, int]  # the vocabulary without the added tokens
    added: dict[str, AddedToken]
    config: TokenizerConfig
    json: TokenizerJson | None
    pieces: Pieces | None

    def id_of(self, text: str) -> int | None:
        return self.added[text].id if text in self.added else self.ids.get(text)

    def role(self, role: str) -> int | None:
        """The id of the token that the tokenizer's settings name as "bos", "eos" and so on."""
        mention = getattr(self.config, f"{role}_token")
        return self.id_of(_text(mention)) if mention else None


def read_source(folder: Path) -> Source:
    config = _read_config(folder)
    if is_present(folder / "tokenizer.json"):
        source = _from_json(folder, config)
    elif is_present(folder / "tokenizer.model"):
        source = _from_pieces(read_pieces(folder / "tokenizer.model"), config)
    else:
        raise FileError(
            "the model has no tokenizer.json or tokenizer.model. Copy the base model's tokenizer "
            "files into its folder. If it has only vocab.txt, vocab.json or tekken.json, "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder) writes tokenizer.json"
        )
    for token in _listed_tokens(folder, source):
        _add(source, token)
    _add_mentioned_tokens(source)
    return source


def _read_config(folder: Path) -> TokenizerConfig:
    config = read_settings(folder / "tokenizer_config.json", TokenizerConfig)
    if config.added_tokens_decoder is None:  # with it, transformers ignores the older file
        older = read_settings(folder / "special_tokens_map.json", TokenizerConfig)
        for name in (*(f"{role}_token" for role in ROLES), "additional_special_tokens"):
            setattr(config, name, getattr(older, name) or getattr(config, name))
    code = config.auto_map
    if code and (isinstance(code, list) or code.get("AutoTokenizer")):
        raise DataError(
            "tokenizer_config.json names code of the model's own as its tokenizer (auto_map), "
            "which is never run here. If the other files describe it fully, remove auto_map"
        )
    return config


def _from_json(folder: Path, config: TokenizerConfig) -> Source:
    json = read_large_json(folder / "tokenizer.json", TokenizerJson)
    pipeline, ids, pieces = recognise(json), json.model.vocab, None
    assert isinstance(ids, dict)  # Unigram is not recognised
    if pipeline.kind is Kind.WORDPIECE and config.do_lower_case == (not pipeline.lowercases):
        raise _disagreement("do_lower_case")
    if pipeline.kind is Kind.BYTE_LEVEL and config.add_prefix_space:
        raise _disagreement("add_prefix_space")
    could_use_scores = pipeline.kind is Kind.SENTENCEPIECE and pipeline.prefix is not Prefix.FIRST
    if could_use_scores and is_present(folder / "tokenizer.model"):
        pieces = read_pieces(folder / "tokenizer.model")
        # A fine-tune that changes the vocabulary often keeps its base model's file.
        is_current = len(pieces.texts) == len(ids) and all(
            ids.get(text) == id for id, text in enumerate(pieces.texts)
        )
        pieces = pieces if is_current and not pieces.unsupported else None
    return Source(pipeline, ids, {}, config, json, pieces)


def _disagreement(setting: str) -> DataError:
    return DataError(
        f"{setting} in tokenizer_config.json contradicts tokenizer.json, so the tokens depend on "
        "which library reads them. Correct the one that the model was not trained with"
    )


def _from_pieces(pieces: Pieces, config: TokenizerConfig) -> Source:
    pieces.require_supported()
    texts = list(pieces.texts)
    for token in _decoder_tokens(config):  # a fine-tune may rename a reserved piece
        if 0 <= token.id < len(texts):
            texts[token.id] = token.content
    ids = {text: id for id, text in enumerate(texts)}
    if len(ids) < len(texts):
        twice = next(text for id, text in enumerate(texts) if ids[text] != id)
        raise DamagedFileError(f"tokenizer.model: {twice!r:.80} has two ids")
    added = {
        texts[id]: AddedToken(texts[id], id, normalized=True)
        for id, kind in enumerate(pieces.types)
        if kind == TokenType.USER_DEFINED
    }
    for role, id in pieces.roles.items():
        if 0 <= id < len(texts) and not getattr(config, f"{role}_token"):
            setattr(config, f"{role}_token", texts[id])
    adds_prefix = pieces.adds_prefix and config.add_prefix_space is not False
    prefix = Prefix.ALWAYS if adds_prefix else Prefix.NEVER
    pipeline = Pipeline(Kind.SENTENCEPIECE, prefix=prefix, normalizes_spaces=True)
    return Source(pipeline, ids, added, config, None, pieces)


def _decoder_tokens(config: TokenizerConfig) -> list[AddedToken]:
    return [
        replace(token, id=int(id) if id.isdecimal() and len(id) < 20 else -1)
        for id, token in (config.added_tokens_decoder or {}).items()
    ]


def _listed_tokens(folder: Path, source: Source) -> list[AddedToken]:
    """Where a token is listed twice, the later entry has the settings that count."""
    in_json = source.json.added_tokens if source.json else []
    if source.config.added_tokens_decoder is not None:
        return in_json + _decoder_tokens(source.config)
    older = read_settings(folder / "added_tokens.json", dict[str, TokenId])
    return [AddedToken(text, id, normalized=True) for text, id in older.items()] + in_json


def _add(source: Source, token: AddedToken) -> None:
    if token.id < 0 or not token.content:
        raise DamagedFileError(f"the added token {token.content!r:.80} needs both text and an id")
    known = source.id_of(token.content)
    if known not in (None, token.id):
        raise DamagedFileError(
            f"the tokenizer's files give {token.content!r:.80} two ids, {known} and {token.id}"
        )
    source.added[token.content] = token


def _text(mention: str | AddedToken) -> str:
    return mention if isinstance(mention, str) else mention.content


def _add_mentioned_tokens(source: Source) -> None:
    """transformers adds every token that the settings mention, after the last if it is new."""
    config = source.config
    extra = config.extra_special_tokens or []
    with_roles: list[Mention] = [getattr(config, f"{role}_token") for role in ROLES]
    others = [
        *(config.additional_special_tokens or []),
        *(extra.values() if isinstance(extra, dict) else extra),
    ]
    used = [max(source.ids.values(), default=-1), *(token.id for token in source.added.values())]
    next_id = max(used) + 1
    for text in filter(None, map(_text, filter(None, with_roles + others))):
        if text in source.added:
            continue
        if text in source.ids:
            source.added[text] = AddedToken(text, source.ids[text], special=True)
        else:
            source.added[text] = AddedToken(text, next_id, special=True)
            next_id += 1
    for mention in filter(None, with_roles):
        if token := source.added.get(_text(mention)):
            token.special = True

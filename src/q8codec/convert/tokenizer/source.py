"""A model's tokenizer, gathered from its files in the order of precedence of transformers."""

from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from q8codec.convert.tokenizer.pieces import Pieces
from q8codec.convert.tokenizer.pipelines import Kind, Pipeline, Prefix, recognise
from q8codec.convert.tokenizer.reading import read_large_json, read_settings
from q8codec.convert.tokenizer.schema import (
    AddedToken,
    Mention,
    TokenId,
    TokenizerConfig,
    TokenizerJson,
    TokenType,
)
from q8codec.convert.tokenizer.templates import read_templates
from q8codec.errors import DamagedFileError, DataError, FileError
from q8codec.storage.folders import Folder

ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


@dataclass
class Source:
    pipeline: Pipeline
    ids: dict[str, int]  # the vocabulary without the added tokens
    added: dict[str, AddedToken]
    config: TokenizerConfig
    json: TokenizerJson | None
    pieces: Pieces | None  # None too if it is not the same tokenizer as the JSON
    templates: dict[str, str] = field(default_factory=dict)

    def id_of(self, text: str) -> int | None:
        return self.added[text].id if text in self.added else self.ids.get(text)

    def role_text(self, role: str) -> str:
        """The token that the tokenizer's settings name as "bos", "eos" and so on, or ""."""
        return _text(getattr(self.config, f"{role}_token"))

    def role(self, role: str) -> int | None:
        text = self.role_text(role)
        return self.id_of(text) if text else None


def read_source(folder: Folder) -> Source:
    config = _read_config(folder)
    if folder.expects("tokenizer.json"):
        source = _from_json(folder, config)
    elif folder.expects("tokenizer.model"):
        source = _from_pieces(Pieces(folder.open("tokenizer.model")), config)
    else:
        raise FileError(
            "the model has no tokenizer.json or tokenizer.model. Copy the base model's tokenizer "
            "files into its folder. If it has only vocab.txt, vocab.json or tekken.json, "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder) writes tokenizer.json"
        )
    for token in _listed_tokens(folder, source):
        _add(source, token)
    _add_mentioned_tokens(source)
    source.templates = read_templates(folder, config)
    if source.pipeline.prefix is Prefix.FIRST and source.pieces:
        _choose_between_files(source)
    return source


def _choose_between_files(source: Source) -> None:
    """Mistral's two files disagree on the space after a special token and before a space.

    A base model was trained with tokenizer.model. Chat templates and added tokens come from
    transformers, which reads tokenizer.json.
    """
    if source.templates or any(text not in source.ids for text in source.added):
        source.pieces = None
    else:
        source.pipeline = source.pipeline._replace(prefix=Prefix.ALWAYS)


def _read_config(folder: Folder) -> TokenizerConfig:
    config = read_settings(folder, "tokenizer_config.json", TokenizerConfig)
    if config.added_tokens_decoder is None:  # with it, transformers ignores the older file
        older = read_settings(folder, "special_tokens_map.json", TokenizerConfig)
        for name in (*(f"{role}_token" for role in ROLES), "additional_special_tokens"):
            setattr(config, name, getattr(older, name) or getattr(config, name))
    code = config.auto_map
    if code and (isinstance(code, list) or code.get("AutoTokenizer")):
        raise DataError(
            "tokenizer_config.json names code of the model's own as its tokenizer (auto_map), "
            "which is never run here. If the other files describe it fully, remove auto_map"
        )
    return config


def _from_json(folder: Folder, config: TokenizerConfig) -> Source:
    json = read_large_json(folder.open("tokenizer.json"), TokenizerJson)
    pipeline, ids, pieces = recognise(json), json.model.vocab, None
    if isinstance(ids, list):
        ids = _numbered([text for text, _ in ids], "tokenizer.json")
    _require_agreement(config, pipeline)
    if pipeline.kind in (Kind.BYTE_LEVEL, Kind.SENTENCEPIECE) and not len(json.model.merges):
        raise DamagedFileError(
            f"{folder.place('tokenizer.json')} is damaged: its model has no merges"
        )
    if len(json.model.merges):
        # A copy without the indentation is a third of the size, and frees the file's bytes.
        json.model.merges = msgspec.Raw(msgspec.json.format(json.model.merges, indent=-1))
    if pipeline.kind is Kind.SENTENCEPIECE and folder.expects("tokenizer.model"):
        pieces = Pieces(folder.open("tokenizer.model"))
        # A fine-tune that changes the vocabulary often keeps its base model's file.
        is_current = len(pieces.types) == len(ids) and all(
            ids.get(text) == id for id, text in enumerate(pieces.texts())
        )
        pieces = pieces if is_current and not pieces.unsupported else None
    return Source(pipeline, ids, {}, config, json, pieces)


def _require_agreement(config: TokenizerConfig, pipeline: Pipeline) -> None:
    """transformers lets these settings override tokenizer.json, and other libraries do not."""
    # Other classes leave a byte-level tokenizer as it is, whatever add_prefix_space says.
    obeys_prefix_setting = pipeline.name == "gpt-2" or (config.tokenizer_class or "").startswith(
        ("GPT2", "Qwen")
    )
    if pipeline.kind is Kind.WORDPIECE:
        in_json = {
            "do_lower_case": pipeline.lowercases,
            "strip_accents": pipeline.strips_accents,
            "tokenize_chinese_chars": True,
        }
    elif pipeline.kind is Kind.BYTE_LEVEL and not obeys_prefix_setting:
        in_json = {}
    else:
        in_json = {"add_prefix_space": pipeline.prefix is not Prefix.NEVER}
    for setting, value in in_json.items():
        if getattr(config, setting) not in (None, value):
            raise DataError(
                f"{setting} in tokenizer_config.json contradicts tokenizer.json. Correct the one "
                "that the model was not trained with"
            )


def _from_pieces(pieces: Pieces, config: TokenizerConfig) -> Source:
    if pieces.unsupported:
        raise DataError(
            f"tokenizer.model uses {' and '.join(pieces.unsupported)}, which llama.cpp's "
            "SentencePiece tokenizer lacks. Run this model with transformers"
        )
    texts = list(pieces.texts())
    for token in _decoder_tokens(config):  # a fine-tune may rename a reserved piece
        if 0 <= token.id < len(texts):
            texts[token.id] = token.content
    ids = _numbered(texts, "tokenizer.model")
    added = {
        texts[id]: AddedToken(texts[id], id, normalized=True)
        for id, kind in enumerate(pieces.types.tolist())
        if kind == TokenType.USER_DEFINED
    }
    for role, id in pieces.roles.items():
        if 0 <= id < len(texts) and not getattr(config, f"{role}_token"):
            setattr(config, f"{role}_token", texts[id])
    adds_prefix = pieces.adds_prefix and config.add_prefix_space is not False
    prefix = Prefix.ALWAYS if adds_prefix else Prefix.NEVER
    pipeline = Pipeline(Kind.SENTENCEPIECE, prefix=prefix, normalizes_spaces=True)
    return Source(pipeline, ids, added, config, None, pieces)


def _numbered(texts: list[str], file: str) -> dict[str, int]:
    ids = {text: id for id, text in enumerate(texts)}
    if len(ids) < len(texts):
        twice = next(text for id, text in enumerate(texts) if ids[text] != id)
        raise DamagedFileError(f"{file}: {twice!r:.80} has two ids")
    return ids


def _decoder_tokens(config: TokenizerConfig) -> list[AddedToken]:
    return [
        replace(token, id=int(id) if id.isdecimal() and len(id) < 20 else -1)
        for id, token in (config.added_tokens_decoder or {}).items()
    ]


def _listed_tokens(folder: Folder, source: Source) -> list[AddedToken]:
    """Where a token is listed twice, the later entry has the settings that count."""
    in_json = source.json.added_tokens if source.json else []
    if source.config.added_tokens_decoder is not None:
        return in_json + _decoder_tokens(source.config)
    older = read_settings(folder, "added_tokens.json", dict[str, TokenId])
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


def _text(mention: Mention) -> str:
    return mention.content if isinstance(mention, AddedToken) else mention or ""


def _add_mentioned_tokens(source: Source) -> None:
    """transformers adds every token that the settings mention, after the last if it is new."""
    config = source.config
    extra = config.extra_special_tokens or []
    with_roles = [source.role_text(role) for role in ROLES]
    others = [
        *(config.additional_special_tokens or []),
        *(extra.values() if isinstance(extra, dict) else extra),
    ]
    used = [max(source.ids.values(), default=-1), *(token.id for token in source.added.values())]
    next_id = max(used) + 1
    for text in filter(None, [*with_roles, *map(_text, others)]):
        if text in source.added:
            continue
        if text in source.ids:
            source.added[text] = AddedToken(text, source.ids[text], special=True)
        else:
            source.added[text] = AddedToken(text, next_id, special=True)
            next_id += 1
    for text in filter(None, with_roles):
        source.added[text].special = True

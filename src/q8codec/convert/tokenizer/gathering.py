"""A model's tokenizer, gathered from its files in the order of precedence of transformers."""

from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from q8codec.convert.tokenizer.pieces import Pieces
from q8codec.convert.tokenizer.pipelines import Kind, Pipeline, Prefix, recognise
from q8codec.convert.tokenizer.reading import checked, read_large_json, read_settings
from q8codec.convert.tokenizer.schema import (
    AddedToken,
    Mention,
    TokenId,
    TokenizerConfig,
    TokenizerJson,
)
from q8codec.convert.tokenizer.settings import require_agreement, require_plain_settings
from q8codec.convert.tokenizer.templates import read_templates
from q8codec.errors import DamagedFileError, DataError, FileError
from q8codec.llama_cpp.vocabulary import TokenType
from q8codec.storage.folders import Folder
from q8codec.storage.json_files import read_optional_json

ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_OTHER_MENTIONS = (
    "model_specific_special_tokens",
    "additional_special_tokens",
    "extra_special_tokens",
)


@dataclass
class Tokenizer:
    pipeline: Pipeline
    ids: dict[str, int]  # the vocabulary without the added tokens
    added: dict[str, AddedToken]
    config: TokenizerConfig
    json: TokenizerJson | None
    pieces: Pieces | None  # None too if it is not the same tokenizer as the JSON
    templates: dict[str, str] = field(default_factory=dict)
    gets_more_spaces: bool = False  # than its files ask for, so that plain text is right

    def id_of(self, text: str) -> int | None:
        return self.added[text].id if text in self.added else self.ids.get(text)

    def role_text(self, role: str) -> str:
        """The token that the tokenizer's settings name as "bos", "eos" and so on, or ""."""
        return _text(getattr(self.config, f"{role}_token"))

    def role(self, role: str) -> int | None:
        text = self.role_text(role)
        return self.id_of(text) if text else None


def read_tokenizer(folder: Folder) -> Tokenizer:
    config = _read_config(folder)
    if folder.expects("tokenizer.json"):
        tokenizer = _from_json(folder, config)
    elif folder.expects("tokenizer.model"):
        tokenizer = _from_pieces(Pieces(folder.open("tokenizer.model")), config)
    else:
        raise FileError(
            "the model has no tokenizer.json or tokenizer.model. Copy the base model's tokenizer "
            "files into its folder. If it has only vocab.txt, vocab.json or tekken.json, "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder) writes tokenizer.json"
        )
    for token in _listed_tokens(folder, tokenizer):
        _add(tokenizer, token)
    _add_mentioned_tokens(tokenizer)
    tokenizer.templates = read_templates(folder, config)
    if tokenizer.pipeline.prefix is Prefix.FIRST and not _is_for_chat(tokenizer):
        tokenizer.pipeline = tokenizer.pipeline._replace(prefix=Prefix.ALWAYS)
        tokenizer.gets_more_spaces = True
    return tokenizer


def _is_for_chat(tokenizer: Tokenizer) -> bool:
    """llama.cpp cannot put a space before a text without also putting one after each added token.

    A base model needs the first, as in tokenizer.model. A chat must not get the second.
    """
    new = tokenizer.added.keys() - tokenizer.ids.keys() - {tokenizer.role_text("pad")}
    return bool(tokenizer.templates or new)


def _read_settings(folder: Folder, name: str) -> TokenizerConfig:
    """transformers takes any further setting such as `image_token` to name a special token."""
    settings = read_optional_json(folder, name)
    further = {
        key: value
        for key, value in settings.items()
        if key.endswith("_token") and key not in TokenizerConfig.__struct_fields__
        if isinstance(value, str | dict)
    }
    if further:
        settings["model_specific_special_tokens"] = further
    return checked(settings, TokenizerConfig, folder.place(name))


def _read_config(folder: Folder) -> TokenizerConfig:
    config = _read_settings(folder, "tokenizer_config.json")
    if config.added_tokens_decoder is None:  # with it, transformers ignores the older file
        older = _read_settings(folder, "special_tokens_map.json")
        for name in (*(f"{role}_token" for role in ROLES), *_OTHER_MENTIONS):
            setattr(config, name, getattr(older, name) or getattr(config, name))
    require_plain_settings(config)
    return config


def _from_json(folder: Folder, config: TokenizerConfig) -> Tokenizer:
    json = read_large_json(folder.open("tokenizer.json"), TokenizerJson)
    pipeline, ids, pieces = recognise(json), json.model.vocab, None
    if isinstance(ids, list):
        ids = {text: id for id, (text, _) in enumerate(ids)}
    require_agreement(config, pipeline, len(ids))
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
    return Tokenizer(pipeline, ids, {}, config, json, pieces)


def _from_pieces(pieces: Pieces, config: TokenizerConfig) -> Tokenizer:
    if pieces.unsupported:
        raise DataError(
            f"tokenizer.model uses {' and '.join(pieces.unsupported)}, which llama.cpp's "
            "SentencePiece tokenizer lacks. Run this model with transformers"
        )
    texts = list(pieces.texts())
    for token in _decoder_tokens(config):  # a fine-tune may rename a reserved piece
        if token.id < len(texts):
            texts[token.id] = token.content
    ids = {text: id for id, text in enumerate(texts)}
    added = {
        texts[id]: AddedToken(texts[id], id, normalized=True)
        for id, kind in enumerate(pieces.types.tolist())
        if kind == TokenType.USER_DEFINED
    }
    for role, id in pieces.roles.items():
        if 0 <= id < len(texts) and not getattr(config, f"{role}_token"):
            setattr(config, f"{role}_token", texts[id])
    adds_prefix = pieces.adds_prefix and config.add_prefix_space is not False
    usual = Prefix.FIRST if config.legacy is False else Prefix.ALWAYS
    prefix = usual if adds_prefix else Prefix.NEVER
    pipeline = Pipeline(Kind.SENTENCEPIECE, prefix=prefix, normalizes_spaces=True)
    return Tokenizer(pipeline, ids, added, config, None, pieces)


def _decoder_tokens(config: TokenizerConfig) -> list[AddedToken]:
    return [replace(token, id=id) for id, token in (config.added_tokens_decoder or {}).items()]


def _listed_tokens(folder: Folder, tokenizer: Tokenizer) -> list[AddedToken]:
    """Where a token is listed twice, the later entry has the settings that count."""
    in_json = tokenizer.json.added_tokens if tokenizer.json else []
    if tokenizer.config.added_tokens_decoder is not None:
        return in_json + _decoder_tokens(tokenizer.config)
    older = read_settings(folder, "added_tokens.json", dict[str, TokenId])
    return [AddedToken(text, id, normalized=True) for text, id in older.items()] + in_json


def _add(tokenizer: Tokenizer, token: AddedToken) -> None:
    if token.id < 0 or not token.content:
        raise DamagedFileError(f"the added token {token.content!r:.80} needs both text and an id")
    known = tokenizer.id_of(token.content)
    if known not in (None, token.id):
        raise DamagedFileError(
            f"the tokenizer's files give {token.content!r:.80} two ids, {known} and {token.id}"
        )
    tokenizer.added[token.content] = token


def _text(mention: Mention) -> str:
    return mention.content if isinstance(mention, AddedToken) else mention or ""


def _add_mentioned_tokens(tokenizer: Tokenizer) -> None:
    """transformers adds every token that the settings mention, after the last if it is new."""
    config = tokenizer.config
    mentions: list[Mention] = [getattr(config, f"{role}_token") for role in ROLES]
    for name in _OTHER_MENTIONS:
        listed = getattr(config, name) or []
        mentions += listed.values() if isinstance(listed, dict) else listed
    used = [token.id for token in tokenizer.added.values()]
    next_id = max([max(tokenizer.ids.values(), default=-1), *used]) + 1
    for mention in mentions:
        text = _text(mention)
        if not text or text in tokenizer.added:
            continue
        token = mention if isinstance(mention, AddedToken) else AddedToken(text)
        tokenizer.added[text] = replace(token, id=tokenizer.ids.get(text, next_id), special=True)
        next_id += text not in tokenizer.ids
    for text in filter(None, map(tokenizer.role_text, ROLES)):
        tokenizer.added[text].special = True

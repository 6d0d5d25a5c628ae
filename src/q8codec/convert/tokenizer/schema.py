"""The parts of Hugging Face's tokenizer files that decide how text is tokenized.

Defaults are those of the `tokenizers` library, which older files rely on.
"""

from typing import Annotated, Any

from msgspec import Meta, Raw, Struct

LONGEST_WORD = 100  # BERT takes a longer word as unknown

TokenId = Annotated[int, Meta(ge=0)]
Score = Annotated[float, Meta(ge=-1e38, le=1e38)]  # GGUF holds it as float32


class AddedToken(Struct):
    """Text that is found in the input before the rest is split and merged."""

    content: str
    id: int = -1
    special: bool = False
    normalized: bool = False  # found in the normalized text, not the text as given
    lstrip: bool = False  # takes the white space before it
    rstrip: bool = False
    single_word: bool = False


class Step(Struct):
    """A normalizer, a pre-tokenizer or a decoder. Each type uses a few of the fields."""

    type: str
    normalizers: "list[Step]" = []
    pretokenizers: "list[Step]" = []
    decoders: "list[Step]" = []
    pattern: dict[str, str] = {}
    behavior: str = ""
    invert: bool = False
    content: str = ""
    prepend: str = ""
    replacement: str = ""
    prepend_scheme: str = "always"
    split: bool = True
    add_prefix_space: bool = True
    use_regex: bool = True
    individual_digits: bool = False
    clean_text: bool = True
    handle_chinese_chars: bool = True
    lowercase: bool = True
    strip_accents: bool | None = None
    strip_left: bool = False
    strip_right: bool = False
    start: int = 0
    stop: int = 0
    precompiled_charsmap: bytes | None = None


class TemplatePart(Struct):
    id: str
    type_id: int = 0  # the segment


class TemplateTokens(Struct):
    ids: list[TokenId]


class PostProcessor(Struct):
    """What goes around the tokens of a text."""

    type: str
    processors: "list[PostProcessor]" = []
    single: list[dict[str, TemplatePart]] = []
    pair: list[dict[str, TemplatePart]] = []
    special_tokens: dict[str, TemplateTokens] = {}
    cls: tuple[str, TokenId] | None = None
    sep: tuple[str, TokenId] | None = None


class Algorithm(Struct):
    vocab: dict[str, TokenId] | list[tuple[str, Score]]  # only Unigram has a list
    type: str | None = None
    merges: Raw = Raw()  # left as JSON: half a million pairs would take 100 MiB as objects
    dropout: float | None = None
    unk_token: str | None = None
    unk_id: TokenId | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    max_input_chars_per_word: int = LONGEST_WORD


class TokenizerJson(Struct):
    model: Algorithm
    added_tokens: list[AddedToken] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: PostProcessor | None = None
    decoder: Step | None = None


class NamedTemplate(Struct):
    name: str
    template: str


Mention = str | AddedToken | None


class TokenizerConfig(Struct):
    """tokenizer_config.json. special_tokens_map.json and chat_template.json hold parts of it."""

    bos_token: Mention = None
    eos_token: Mention = None
    unk_token: Mention = None
    sep_token: Mention = None
    pad_token: Mention = None
    cls_token: Mention = None
    mask_token: Mention = None
    additional_special_tokens: list[Mention] | None = None
    extra_special_tokens: list[Mention] | dict[str, Mention] | None = None
    model_specific_special_tokens: dict[str, Mention] | None = None
    added_tokens_decoder: dict[TokenId, AddedToken] | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool | None = None
    clean_up_tokenization_spaces: bool | None = None
    chat_template: str | list[NamedTemplate] | dict[str, str] | None = None
    tokenizer_class: str | None = None
    auto_map: dict[str, Any] | list[Any] | None = None
    split_special_tokens: bool | None = None
    fix_mistral_regex: bool | None = None
    fast_tokenizer_files: Any = None
    init_inputs: Any = None
    vocab: Any = None
    merges: Any = None
    gguf_file: Any = None


class ModelConfig(Struct):
    """config.json and generation_config.json. Some give -1 for a token that they lack."""

    model_type: str | None = None
    bos_token_id: int | list[int] | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | list[int] | None = None
    suppress_tokens: list[int] | None = None
    type_vocab_size: Annotated[int, Meta(ge=1, lt=1 << 31)] = 2

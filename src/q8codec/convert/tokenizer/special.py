"""The tokens with a role: those that go around a text, and those that end a reply."""

from typing import Any

from q8codec.convert.tokenizer.framing import frame
from q8codec.convert.tokenizer.gathering import Tokenizer
from q8codec.convert.tokenizer.pipelines import Kind
from q8codec.convert.tokenizer.schema import ModelConfig
from q8codec.errors import DataError

KEYS = {
    "bos": "bos_token_id",
    "eos": "eos_token_id",
    "eom": "eom_token_id",
    "eot": "eot_token_id",
    "unk": "unknown_token_id",
    "sep": "seperator_token_id",  # as GGUF spells it
    "pad": "padding_token_id",
    "mask": "mask_token_id",
}
FRAMING_CLASSES = ("Bert", "Roberta", "XLMRoberta")  # whatever the post-processor says
_NO_BOS = '{% set bos_token = "" %}\n'  # Jinja drops a line break after a tag
# llama.cpp ends a reply at these without being told.
KNOWN_ENDS = (
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>",
    "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>",
)  # fmt: skip


def special_keys(
    tokenizer: Tokenizer,
    size: int,
    model: ModelConfig,
    generation: ModelConfig,
    *,
    is_encoder: bool,
) -> dict[str, Any]:
    """The keys under `tokenizer.ggml.` that name tokens by id."""

    def usable(ids: int | list[int] | None) -> list[int]:
        listed = ids if isinstance(ids, list) else [ids]
        return [id for id in listed if id is not None and 0 <= id < size]

    named = {role: tokenizer.role(role) for role in ("bos", "eos", "unk", "sep", "pad", "mask")}
    if is_encoder:
        named |= _usual_roles(tokenizer)
    ids = {role: id for role, id in named.items() if id is not None and id < size}
    ends = usable(ids.get("eos")) + (usable(generation.eos_token_id) or usable(model.eos_token_id))
    before, after = _around_text(tokenizer)
    for role, around in (("bos", before), ("eos", after)):
        if around:
            ids[role] = _role_of_added(tokenizer, role, around)
    fallbacks = {"bos": usable(model.bos_token_id), "eos": ends, "pad": usable(model.pad_token_id)}
    ids = {role: found[0] for role, found in fallbacks.items() if found} | ids

    keys: dict[str, Any] = {"add_bos_token": bool(before), "add_eos_token": bool(after)}
    if tokenizer.pipeline.kind is Kind.WORDPIECE:
        ids |= _wordpiece_roles(tokenizer, before, after)
    else:
        ids |= _further_ends(tokenizer, ends, ids.get("eos"))
    if tokenizer.pipeline.kind is Kind.UNIGRAM and tokenizer.json:
        ids["unk"] = tokenizer.json.model.unk_id or 0
    if suppressed := usable(generation.suppress_tokens):
        keys["suppress_tokens"] = suppressed
    return keys | {KEYS[role]: id for role, id in ids.items()}


def encoder_keys(
    tokenizer: Tokenizer, size: int, model: ModelConfig, *, ranks_pairs: bool
) -> dict[str, Any]:
    """The further keys of a model that llama.cpp runs as BERT."""
    is_framed = (tokenizer.config.tokenizer_class or "Bert").startswith(FRAMING_CLASSES)
    if is_framed and not all(_around_text(tokenizer)):
        raise DataError(
            "tokenizer.json puts no token before or after a text, but transformers 5 puts both for "
            "this model. Save the tokenizer again with the version that trained the model"
        )
    separator = _second_separator(tokenizer, size, ranks_pairs=ranks_pairs)
    keys = {"add_sep_token": separator is not None, "token_type_count": model.type_vocab_size}
    if separator is not None:
        keys[KEYS["sep"]] = separator
        if tokenizer.pipeline.name == "gpt-2":  # the same steps, under the name that RoBERTa has
            return keys | {"pre": "roberta-bpe"}
    return keys


def templates_for_llama_cpp(tokenizer: Tokenizer) -> dict[str, str]:
    """Where a tokenizer has no BOS token, transformers prints none. llama.cpp always has one."""
    # These two classes have one of their own where the settings name none.
    has_default = (tokenizer.config.tokenizer_class or "").startswith(("GPT2", "Llama"))
    has_bos = has_default or tokenizer.role_text("bos")
    return {
        name: text if has_bos or "bos_token" not in text else _NO_BOS + text
        for name, text in tokenizer.templates.items()
    }


def _around_text(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a text."""
    if tokenizer.json:  # transformers 5 then ignores add_bos_token and add_eos_token
        before, after = frame(tokenizer.json.post_processor, texts=1)
        return before, after
    bos, eos, config = tokenizer.role("bos"), tokenizer.role("eos"), tokenizer.config
    return (
        [bos] if bos is not None and config.add_bos_token is not False else [],
        [eos] if eos is not None and config.add_eos_token else [],
    )


def _role_of_added(tokenizer: Tokenizer, role: str, added: list[int]) -> int:
    """llama.cpp adds only the BOS and EOS tokens, so what the tokenizer adds takes that role."""
    side = "before" if role == "bos" else "after"
    if len(added) > 1:
        raise DataError(
            f"the tokenizer puts several tokens {side} each text, and llama.cpp puts one at most. "
            "Leave one in tokenizer.json's post_processor, and write the others in the prompt"
        )
    named, templates = tokenizer.role(role), tokenizer.templates.values()
    if named not in (None, added[0]) and any(f"{role}_token" in text for text in templates):
        raise DataError(
            f"the tokenizer puts id {added[0]:,} {side} each text, but the chat template's "
            f"{role}_token is id {named:,}, and llama.cpp has one token for both. Write the "
            "token's text in the template"
        )
    return added[0]


def _wordpiece_roles(tokenizer: Tokenizer, before: list[int], after: list[int]) -> dict[str, int]:
    assert tokenizer.json
    unknown = tokenizer.id_of(tokenizer.json.model.unk_token or "")
    if not (before and after) or unknown is None:
        raise DataError(
            "llama.cpp's WordPiece needs an unknown token, and always puts a token such as [CLS] "
            "before a text and [SEP] after it. Save the tokenizer with BertTokenizer"
        )
    return {"sep": after[0], "unk": unknown}


def _usual_roles(tokenizer: Tokenizer) -> dict[str, int | None]:
    """Where the settings name none, BERT's and RoBERTa's tokenizer classes take these."""
    is_bert = tokenizer.pipeline.kind is Kind.WORDPIECE
    return {
        role: tokenizer.id_of(f"[{role.upper()}]" if is_bert else f"<{role}>")
        for role in ("unk", "pad", "mask")
        if tokenizer.role(role) is None
    }


def _second_separator(tokenizer: Tokenizer, size: int, *, ranks_pairs: bool) -> int | None:
    """llama-server writes a pair as BOS, text, EOS, perhaps a separator, text, EOS."""
    before, after = _around_text(tokenizer)
    first, between, last = frame(tokenizer.json.post_processor if tokenizer.json else None, texts=2)
    further = between[len(after) :]
    fits = len(further) <= 1 and all(id < size for id in further)
    if tokenizer.pipeline.kind is Kind.WORDPIECE:  # its separator also ends each single text
        fits = further in ([], after)
    if fits and (first, between, last) == (before, after + further, after):
        return further[0] if further else None
    if ranks_pairs:
        raise DataError(
            f"the tokenizer puts the ids {first}, {between} and {last} around a pair of texts, "
            "which llama-server cannot do. Rank with transformers"
        )
    return None


def _further_ends(tokenizer: Tokenizer, ends: list[int], eos: int | None) -> dict[str, int]:
    """GGUF has two more keys for tokens that end a reply."""
    if eos is None:
        raise DataError(
            "the model names no token that ends a text, and llama.cpp would take an ordinary one. "
            "Set eos_token in tokenizer_config.json"
        )
    covered = {eos, *map(tokenizer.id_of, KNOWN_ENDS)}
    further = [id for id in dict.fromkeys(ends) if id not in covered]
    if len(further) > 2:
        raise DataError(
            f"the ids {further!s:.80} all end a reply, and llama.cpp can be told of only two "
            "besides the EOS token. Shorten eos_token_id in generation_config.json"
        )
    # EOM first: left alone, EOT is the end of a turn that llama.cpp finds by its name.
    return dict(zip(("eom", "eot"), further, strict=False))

"""The tokens with a role: those that go around a text, and those that end a reply."""

from typing import Any

from q8codec.convert.tokenizer.pipelines import Kind
from q8codec.convert.tokenizer.schema import ModelConfig, PostProcessor
from q8codec.convert.tokenizer.source import Source
from q8codec.errors import DamagedFileError, DataError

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
# llama.cpp ends a reply at these without being told.
KNOWN_ENDS = (
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>",
    "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>",
)  # fmt: skip


def special_keys(
    source: Source, size: int, model: ModelConfig, generation: ModelConfig
) -> dict[str, Any]:
    """The keys under `tokenizer.ggml.` that name tokens by id."""

    def usable(ids: int | list[int] | None) -> list[int]:
        listed = ids if isinstance(ids, list) else [ids]
        return [id for id in listed if id is not None and 0 <= id < size]

    named = {role: source.role(role) for role in ("bos", "eos", "unk", "sep", "pad", "mask")}
    ids = {role: id for role, id in named.items() if id is not None and id < size}
    ends = usable(ids.get("eos")) + (usable(generation.eos_token_id) or usable(model.eos_token_id))
    before, after = _around_text(source)
    for role, around in (("bos", before), ("eos", after)):
        if around:
            ids[role] = _role_of_added(source, role, around, size)
    if "bos" not in ids:
        _require_no_bos_in_templates(source)
    fallbacks = {"bos": usable(model.bos_token_id), "eos": ends, "pad": usable(model.pad_token_id)}
    ids = {role: found[0] for role, found in fallbacks.items() if found} | ids

    keys: dict[str, Any] = {"add_bos_token": bool(before), "add_eos_token": bool(after)}
    if source.pipeline.kind is Kind.WORDPIECE:
        ids |= _wordpiece_roles(source, before, after)
        keys |= {"add_sep_token": False, "token_type_count": model.type_vocab_size}
    else:
        ids |= _further_ends(source, ends, ids.get("eos"))
    if suppressed := usable(generation.suppress_tokens):
        keys["suppress_tokens"] = suppressed
    return keys | {KEYS[role]: id for role, id in ids.items()}


def _require_no_bos_in_templates(source: Source) -> None:
    """llama.cpp always has a BOS token: the one in config.json, or else an ordinary one."""
    # These two classes have one of their own where the settings name none.
    has_default = (source.config.tokenizer_class or "").startswith(("GPT2", "Llama"))
    if not has_default and any("bos_token" in text for text in source.templates.values()):
        raise DataError(
            "the chat template uses bos_token, but the tokenizer names none: transformers prints "
            "nothing there, and llama.cpp would print a token. Remove it from the template"
        )


def _around_text(source: Source) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a text."""
    if source.json:  # transformers 5 then ignores add_bos_token and add_eos_token
        return _around(source.json.post_processor)
    bos, eos, config = source.role("bos"), source.role("eos"), source.config
    return (
        [bos] if bos is not None and config.add_bos_token is not False else [],
        [eos] if eos is not None and config.add_eos_token else [],
    )


def _around(processor: PostProcessor | None) -> tuple[list[int], list[int]]:
    match processor:
        case None | PostProcessor(type="ByteLevel"):
            return [], []
        case PostProcessor(type="BertProcessing" | "RobertaProcessing", cls=(_, cls), sep=(_, sep)):
            return [cls], [sep]
        case PostProcessor(type="Sequence"):
            before: list[int] = []
            after: list[int] = []
            for inner in processor.processors:
                first, last = _around(inner)
                before += first  # the order is of no use, for more than one is refused
                after += last
            return before, after
        case PostProcessor(type="TemplateProcessing"):
            return _around_in_template(processor)
    raise DataError(
        f"llama.cpp has nothing like tokenizer.json's post_processor {processor.type!r:.80}. "
        "Use a TemplateProcessing"
    )


def _around_in_template(processor: PostProcessor) -> tuple[list[int], list[int]]:
    sides: list[list[int]] = [[]]
    for part in processor.single:
        token = part.get("SpecialToken")
        if token is None:
            sides.append([])
        elif token.id in processor.special_tokens:
            sides[-1] += processor.special_tokens[token.id].ids[:2]  # two are already too many
        else:
            raise DamagedFileError(
                f"tokenizer.json's post_processor has no id for {token.id!r:.80}"
            )
    if len(sides) != 2:
        raise DamagedFileError("tokenizer.json's post_processor must hold the text exactly once")
    return sides[0], sides[1]


def _role_of_added(source: Source, role: str, added: list[int], size: int) -> int:
    """llama.cpp adds only the BOS and EOS tokens, so what the tokenizer adds takes that role."""
    side = "before" if role == "bos" else "after"
    if len(added) > 1:
        raise DataError(
            f"the tokenizer puts several tokens {side} each text, and llama.cpp puts one at most. "
            "Leave one in tokenizer.json's post_processor, and write the others in the prompt"
        )
    if added[0] >= size:
        raise DataError(
            f"the tokenizer puts id {added[0]:,} {side} each text, but the embedding has only "
            f"{size:,} rows. Use the tokenizer that the model was trained with"
        )
    named, templates = source.role(role), source.templates.values()
    if named not in (None, added[0]) and any(f"{role}_token" in text for text in templates):
        raise DataError(
            f"the tokenizer puts id {added[0]:,} {side} each text, but the chat template's "
            f"{role}_token is id {named:,}, and llama.cpp has one token for both. Write the "
            "token's text in the template"
        )
    return added[0]


def _wordpiece_roles(source: Source, before: list[int], after: list[int]) -> dict[str, int]:
    assert source.json
    unknown = source.id_of(source.json.model.unk_token or "")
    if not (before and after) or unknown is None:
        raise DataError(
            "llama.cpp's WordPiece needs an unknown token, and always puts a token such as [CLS] "
            "before a text and [SEP] after it. Save the tokenizer with BertTokenizer"
        )
    # Where the settings name none, BertTokenizer takes these.
    usual = {"pad": source.id_of("[PAD]"), "mask": source.id_of("[MASK]")}
    unnamed = {role: id for role, id in usual.items() if source.role(role) is None}
    return {role: id for role, id in unnamed.items() if id is not None} | {
        "sep": after[0],
        "unk": unknown,
    }


def _further_ends(source: Source, ends: list[int], eos: int | None) -> dict[str, int]:
    """GGUF has two more keys for tokens that end a reply."""
    if eos is None:
        raise DataError(
            "the model names no token that ends a text, and llama.cpp would take an ordinary one. "
            "Set eos_token in tokenizer_config.json"
        )
    covered = {eos, *map(source.id_of, KNOWN_ENDS)}
    further = [id for id in dict.fromkeys(ends) if id not in covered]
    if len(further) > 2:
        raise DataError(
            f"the ids {further!s:.80} all end a reply, and llama.cpp can be told of only two "
            "besides the EOS token. Shorten eos_token_id in generation_config.json"
        )
    # EOM first: left alone, EOT is the end of a turn that llama.cpp finds by its name.
    return dict(zip(("eom", "eot"), further, strict=False))

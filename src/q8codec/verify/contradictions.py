"""Where a GGUF model disagrees with itself, which needs no source to see."""

from q8codec.files.source import Source

_TOKENS = "tokenizer.ggml.tokens"


def contradictions(model: Source) -> list[str]:
    """Each as a whole sentence."""
    tokens = model.metadata.get(_TOKENS)
    if not isinstance(tokens, list):
        return []
    ids = {key: model.metadata[key] for key in model.metadata if key.endswith("_token_id")}
    return [
        f"key {key!r} is {id}, but the vocabulary has only {len(tokens):,} tokens"
        for key, id in ids.items()
        if key.startswith("tokenizer.") and isinstance(id, int) and id >= len(tokens)
    ]

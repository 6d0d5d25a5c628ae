"""A Hugging Face model as the GGUF that it converts to, for verifying and comparing.

The GGUF may come from llama.cpp's converter, which spells a few things in its own way.
"""

from collections.abc import Mapping

from q8codec.convert.adapters.folder import description_of
from q8codec.convert.conversion import converted
from q8codec.convert.description import Description
from q8codec.convert.family import Family
from q8codec.convert.metadata import shortened_context
from q8codec.files.gguf.schema import ARCHITECTURE_KEY, EMBEDDING
from q8codec.files.source import Source, Tensors
from q8codec.files.tensor import StoredTensor
from q8codec.files.types import F16
from q8codec.llama_cpp.vocabulary import KIND, TOKENS, TYPES, TokenType
from q8codec.storage.weights import CONFIG
from q8codec.transforms import derived

# llama.cpp's converter works these out in float32, and does its arithmetic on a float16
# checkpoint in float16. Both errors are relative.
_BY_FORMULA, _FORMULA_ERROR = ("rope_freqs.weight", "ssm_a"), 1e-5
_FLOAT16_ERROR = 2.0**-10


def is_conversion(gguf: Source, model: Source) -> bool:
    """Whether the GGUF has llama.cpp's names, and the safetensors a checkpoint's and a config."""
    return (
        (EMBEDDING in gguf.tensors or ARCHITECTURE_KEY in gguf.metadata)
        and gguf.tensors.keys().isdisjoint(model.tensors)
        and model.folder.expects(CONFIG)
    )


def _join_as_in(gguf: Source, family: Family, tensors: dict[str, StoredTensor]) -> None:
    for name in gguf.tensors:
        for whole, ends in family.joined_elsewhere.items():
            names = [name.removesuffix(whole) + end for end in ends]
            if name.endswith(whole) and all(part in tensors for part in names):
                parts = [tensors.pop(part) for part in names]
                rows = sum(part.shape[0] for part in parts)
                tensors[name] = derived.joined(parts, (rows, parts[0].shape[1]))


def _tolerances(tensors: Mapping[str, StoredTensor], source: Source) -> dict[str, float]:
    found = {name: _FORMULA_ERROR for name in tensors if name.endswith(_BY_FORMULA)}
    for name, tensor in tensors.items():
        origin = source.tensors.get(tensor.name)
        if origin and origin.type != tensor.type and len(tensor.shape) == 1:  # so it is computed
            found[name] = _FLOAT16_ERROR if origin.type == F16 else found.get(name, 0)
    return found


def _with_context_as_in(gguf: Source, expected: Source, described: Description) -> Source:
    """That converter does not cut the context length to a sliding window."""
    family, config = described.family, described.config
    key, window = f"{family.architecture}.context_length", shortened_context(family, config)
    whole = config.count("max_position_embeddings")
    if not window or gguf.metadata.get(key) != whole:
        return expected
    note = f"past {window:,} tokens, llama.cpp does not compute what the model does"
    return expected.changed(metadata={**expected.metadata, key: whole}, notes=[note])


def _with_mask_as_in(gguf: Source, expected: Source) -> Source:
    """That converter takes XLM-RoBERTa's last token, which only training uses, for padding."""
    keys = dict(expected.metadata)
    if keys.get(KIND) != "t5":
        return expected
    tokens, types = keys[TOKENS].decode(), keys[TYPES].copy()
    theirs, padding = gguf.metadata.get(TOKENS), f"[PAD{len(tokens) - 2}]"
    if tokens[-1] != "<mask>" or not isinstance(theirs, list) or theirs[-1:] != [padding]:
        return expected
    tokens[-1], types[-1] = padding, TokenType.UNUSED
    note = "the file has no token <mask>, so a text that holds it becomes other tokens"
    return expected.changed(metadata=keys | {TOKENS: tokens, TYPES: types}, notes=[note])


def as_converted(
    gguf: Source, checkpoint: Source, *, with_tokenizer: bool
) -> tuple[Source, dict[str, float]]:
    """What a sound conversion holds, and the relative error allowed in each computed tensor.

    Raises:
        Q8Error: `convert_model` would refuse the checkpoint.
    """
    described = description_of(checkpoint.folder, checkpoint.place)
    family = described.family
    has_draft = any(".nextn." in name for name in gguf.tensors)
    model = converted(described, checkpoint, draft=has_draft, with_tokenizer=with_tokenizer)
    tensors = Tensors(model.tensors)
    tolerances = _tolerances(tensors, checkpoint)
    _join_as_in(gguf, family, tensors)
    expected = model.changed(tensors=tensors)
    return _with_mask_as_in(gguf, _with_context_as_in(gguf, expected, described)), tolerances

"""Types that a user asks for, over a mix's: by role, by pattern, or as another file has them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from q8codec.errors import DataError, naming
from q8codec.files.source import Source
from q8codec.files.types import TensorType, type_named
from q8codec.formats.registry import ENCODED_FORMATS
from q8codec.llama_cpp.mixes import Role
from q8codec.llama_cpp.patterns import as_in_llama_quantize
from q8codec.phrases import some_of
from q8codec.recipes.example import Example, read_example
from q8codec.storage.json_files import read_utf8_text
from q8codec.storage.stores import PathLike

_Pattern = tuple[re.Pattern[str], TensorType]
# It can be larger than all the layers, so a pattern may set it apart from the other embedding.
_LAYER_EMBEDDING = "per_layer_token_embd.weight"


def writable_type(type: str, asker: str) -> TensorType:
    kind = type if isinstance(type, TensorType) else type_named(str(type).upper())
    if not kind.is_writable:
        known = ", ".join([*ENCODED_FORMATS, "BF16", "F16", "F32"])
        raise DataError(f"{asker} would be {kind}, but a tensor's type is one of {known}")
    return kind


def _pattern(text: str, type: str) -> _Pattern:
    with naming(f"the pattern {text!r}"):
        compiled = as_in_llama_quantize(text)
    return compiled, writable_type(type, f"the pattern {text!r}")


def split_tensor_type(word: str) -> tuple[str, str]:
    pattern, _, kind = word.partition("=")
    if not (pattern and kind):
        raise DataError(f"{word!r:.80} is not a pattern and a type, such as attn_v=q8_0")
    return pattern, kind


@dataclass(frozen=True)
class Overrides:
    """As a call gives them. `read` opens the files among them."""

    output_type: TensorType | None = None
    embedding_type: TensorType | None = None
    patterns: list[_Pattern] = field(default_factory=list)
    pattern_file: PathLike | None = None
    like: PathLike | None = None

    @classmethod
    def of(
        cls,
        output_type: str | None,
        embedding_type: str | None,
        tensor_types: Mapping[str, str] | None,
        pattern_file: PathLike | None,
        like: PathLike | None,
    ) -> "Overrides":
        return cls(
            None if output_type is None else writable_type(output_type, "the output layer"),
            None if embedding_type is None else writable_type(embedding_type, "the embedding"),
            [_pattern(*pair) for pair in (tensor_types or {}).items()],
            pattern_file,
            like,
        )

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def read(self, source: Source) -> "AskedTypes":
        patterns = list(self.patterns)
        if self.pattern_file:
            words = read_utf8_text(source.inputs.open(self.pattern_file)).split()
            with naming(self.pattern_file):
                patterns += [_pattern(*split_tensor_type(word)) for word in words]
        return AskedTypes(self, patterns, read_example(self.like, source) if self.like else None)


@dataclass(frozen=True)
class AskedTypes:
    overrides: Overrides
    patterns: list[_Pattern]
    example: Example | None

    def type_for(self, name: str, role: Role) -> TensorType | None:
        """A role outranks a pattern, and of the patterns the first that matches decides."""
        matched = next((kind for pattern, kind in self.patterns if pattern.search(name)), None)
        if matched and name == _LAYER_EMBEDDING:
            return matched
        if role is Role.EMBEDDING and self.overrides.embedding_type:
            return self.overrides.embedding_type
        if role is Role.OUTPUT and self.overrides.output_type:
            return self.overrides.output_type
        return matched

    def notes(self, source: Source, has_imatrix: bool) -> list[str]:
        idle = [p.pattern for p, _ in self.patterns if not any(map(p.search, source.tensors))]
        notes = [f"no tensor matches the pattern {some_of(idle, 3)}"] if idle else []
        if self.example and self.example.had_imatrix and not has_imatrix:
            notes.append(
                f"{self.overrides.like} was made with an importance matrix, and this is not"
            )
        return notes

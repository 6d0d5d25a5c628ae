"""llama-quantize's mixes: a type for most matrices, and rows that raise it where that pays.

spec/mixes.md has the same table in words.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from q8codec.errors import DataError
from q8codec.files.gguf.schema import ARCHITECTURE_KEY
from q8codec.files.source import Source
from q8codec.files.types import TensorType, type_named
from q8codec.llama_cpp.exemptions import layer_of


class Mix(NamedTuple):
    name: str
    file_type: int  # llama.cpp's llama_ftype, for `general.file_type`
    main_type: str


MIXES = {
    mix.name: mix
    for mix in [
        Mix("Q8_0", 7, "Q8_0"),
        Mix("Q6_K", 18, "Q6_K"),
        Mix("Q5_K_M", 17, "Q5_K"),
        Mix("Q5_K_S", 16, "Q5_K"),
        Mix("Q5_1", 9, "Q5_1"),
        Mix("Q5_0", 8, "Q5_0"),
        Mix("Q4_K_M", 15, "Q4_K"),
        Mix("Q4_K_S", 14, "Q4_K"),
        Mix("Q4_1", 3, "Q4_1"),
        Mix("Q4_0", 2, "Q4_0"),
        Mix("IQ4_NL", 25, "IQ4_NL"),
        Mix("IQ4_XS", 30, "IQ4_XS"),
        Mix("Q3_K_L", 13, "Q3_K"),
        Mix("Q3_K_M", 12, "Q3_K"),
        Mix("Q3_K_S", 11, "Q3_K"),
        Mix("IQ3_M", 27, "IQ3_S"),
        Mix("IQ3_S", 26, "IQ3_S"),
        Mix("IQ3_XS", 22, "IQ3_S"),
        Mix("IQ3_XXS", 23, "IQ3_XXS"),
        Mix("Q2_K", 10, "Q2_K"),
        Mix("Q2_K_S", 21, "Q2_K"),
        Mix("IQ2_M", 29, "IQ2_S"),
        Mix("IQ2_S", 28, "IQ2_XS"),
        Mix("IQ2_XS", 20, "IQ2_XS"),
        Mix("IQ2_XXS", 19, "IQ2_XXS"),
        Mix("IQ1_M", 31, "IQ1_M"),
        Mix("IQ1_S", 24, "IQ1_S"),
        Mix("MXFP4_MOE", 38, "MXFP4"),
        Mix("TQ2_0", 37, "TQ2_0"),
        Mix("TQ1_0", 36, "TQ1_0"),
        Mix("Q2_0", 41, "Q2_0"),
        Mix("Q1_0", 40, "Q1_0"),
        Mix("BF16", 32, "BF16"),
        Mix("F16", 1, "F16"),
        Mix("F32", 0, "F32"),
    ]
}
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
_ALIASES |= {"BFLOAT16": "BF16", "FLOAT16": "F16", "FLOAT32": "F32"}
_ALIASES |= {str(mix.file_type): name for name, mix in MIXES.items()}
# For rows that are not whole blocks, a type of 32 values that is at least as fine.
FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}
FALLBACKS |= dict.fromkeys(["Q2_K", "Q3_K", "TQ1_0", "TQ2_0", "Q2_0"], "Q4_0")
FALLBACKS |= dict.fromkeys(["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S"], "IQ4_NL")
FALLBACKS |= dict.fromkeys(["IQ3_XXS", "IQ3_S"], "IQ4_NL")
FALLBACKS |= {"Q1_0": "Q4_0", "NVFP4": "Q5_0"}  # where llama-quantize gives up
# These round to two or three levels with no search, so weights must be trained to lie on them.
FOR_TRAINED_LEVELS = ("TQ1_0", "TQ2_0", "Q1_0", "Q2_0")
_POOR_UNWEIGHTED = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS")


def mix_named(name: object) -> Mix:
    """By any name or number that llama-quantize takes, in capitals or not."""
    word = str(name).upper()
    if mix := MIXES.get(_ALIASES.get(word, word)):
        return mix
    raise DataError(f"the type must be one of {', '.join(MIXES)}, not {name!r}")


class Role(Enum):
    OUTPUT = auto()
    EMBEDDING = auto()
    VALUES = auto()  # attention's, alone or joined with the keys
    KEYS = auto()
    QUERIES = auto()
    ATTENTION_OUTPUT = auto()
    ATTENTION_GATE = auto()
    UP = auto()  # these four are the feed-forward network's
    GATE = auto()
    LATENT = auto()
    DOWN = auto()
    OTHER = auto()


# The first that matches.
_ROLES = [
    (re.compile(pattern, re.DOTALL), role)
    for pattern, role in [
        (r"^output\.weight\Z", Role.OUTPUT),
        (r"^(per_layer_)?token_embd\.weight\Z", Role.EMBEDDING),
        (r"attn_(qkv|qkv_gate|kv_b|v)\.weight", Role.VALUES),
        (r"attn_k\.weight", Role.KEYS),
        (r"attn_q\.weight", Role.QUERIES),
        (r"attn_output\.weight", Role.ATTENTION_OUTPUT),
        (r"ffn_up", Role.UP),
        (r"ffn_gate", Role.GATE),
        (r"ffn_latent", Role.LATENT),
        (r"attn_gate\.weight", Role.ATTENTION_GATE),
        (r"ffn_down", Role.DOWN),
    ]
]


def role_of(name: str) -> Role:
    return next((role for pattern, role in _ROLES if pattern.search(name)), Role.OTHER)


def demands_importances(mix: Mix, name: str, type: str) -> bool:
    """Whether so few bits are left that llama-quantize makes this tensor only with importances."""
    is_poor = type in _POOR_UNWEIGHTED or (mix.name, type) == ("Q2_K_S", "Q2_K")
    return is_poor and role_of(name) not in (Role.EMBEDDING, Role.OUTPUT)


class Traits(NamedTuple):
    """What the rows ask of a model."""

    architecture: object
    layers: int
    experts: int
    shares_values: bool  # four or more heads of queries for each head of values
    is_70b: bool
    has_imatrix: bool

    @property
    def is_falcon(self) -> bool:
        return self.architecture == "falcon"


def _traits(metadata: Mapping[str, Any], has_imatrix: bool) -> Traits:
    architecture = metadata.get(ARCHITECTURE_KEY)

    def count(key: str, default: int = 0) -> int:
        value = metadata.get(f"{architecture}.{key}")
        first = value[0] if isinstance(value, list) and value else value  # the first layer's
        return int(first) if hasattr(first, "__index__") else default  # type: ignore[arg-type]

    layers, experts, heads = map(count, ("block_count", "expert_count", "attention.head_count"))
    value_heads = count("attention.head_count_kv", heads)
    is_llama_70b = architecture in ("llama", "llama-embed") and heads != value_heads
    is_70b = layers == 80 and (is_llama_70b or architecture in ("qwen2", "deci", "olmo"))
    return Traits(
        architecture,
        layers,
        experts,
        shares_values=0 < 4 * value_heads <= heads,
        is_70b=is_70b or (architecture == "jais2" and layers == 68),
        has_imatrix=has_imatrix,
    )


class Place(NamedTuple):
    """A matrix among those of its role."""

    model: Traits
    name: str
    turn: int  # how many came before it
    number: int  # the same, but in a model with experts the layer of a feed-forward matrix
    among: int
    width: int
    type: TensorType  # as the rows above have left it

    def in_first(self, parts: int) -> bool:
        return self.number < self.among // parts

    def is_named(self, *words: str) -> bool:
        return any(word in self.name for word in words)

    @property
    def is_inner(self) -> bool:
        """Neither in the first eighth nor in the last."""
        return self.among // 8 <= self.number < 7 * self.among // 8

    @property
    def is_favoured(self) -> bool:
        """The first eighth, the last eighth, and every third one between them."""
        return not self.is_inner or (self.number - self.among // 8) % 3 == 2


class Row(NamedTuple):
    mixes: str  # their names, or EVERY
    type: str
    when: Callable[[Place], bool] = lambda _: True


EVERY = "every mix"
_SMALLEST = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ2_M"
_INNER_LAYERS = [Row("IQ3_XS", "IQ3_XXS", lambda at: at.is_inner)]
_QUERIES_AND_KEYS = [Row("IQ3_XS", "IQ3_XXS"), Row("IQ3_XXS", "IQ2_S")]
_FINE_IN_MUSE_SPARK = [Row(EVERY, "Q8_0", lambda at: at.model.architecture == "muse-spark")]

# Of the rows that apply to a matrix, the last decides.
ROWS: dict[Role, list[Row]] = {
    Role.OUTPUT: [
        Row(EVERY, "Q8_0", lambda at: at.model.is_falcon or at.width % at.type.block_values > 0),
        Row(EVERY, "Q6_K", lambda at: at.type != "Q8_0"),
        Row(f"{_SMALLEST} IQ3_XXS", "Q5_K", lambda at: at.type != "Q8_0"),
    ],
    Role.EMBEDDING: [
        Row(_SMALLEST, "Q2_K"),
        Row("IQ2_S IQ2_M IQ3_XXS", "IQ3_S"),
        Row("TQ1_0 TQ2_0 Q2_0", "Q4_K"),
    ],
    Role.VALUES: [
        Row("Q2_K", "Q3_K"),
        Row("IQ3_XXS", "IQ3_S", lambda at: not at.model.has_imatrix),
        Row("Q2_K Q2_K_S IQ3_XXS IQ3_XS IQ3_S", "Q4_K", lambda at: at.model.shares_values),
        Row("IQ3_M Q3_K_M", "Q4_K"),
        Row("Q3_K_M", "Q5_K", lambda at: at.number < 2),
        Row("Q3_K_L", "Q5_K"),
        Row("IQ4_NL IQ4_XS", "Q5_K", lambda at: at.model.shares_values),
        Row("Q4_K_S", "Q5_K", lambda at: at.number < 4),
        Row("Q4_K_M Q5_K_M", "Q6_K", lambda at: at.is_favoured),
        Row(EVERY, "Q5_K", lambda at: at.model.is_70b and at.type in ("Q3_K", "Q4_K")),
        Row(EVERY, "Q8_0", lambda at: at.model.experts == 8),
        Row(_SMALLEST, "Q2_K"),
        Row("IQ2_S IQ2_M", "IQ3_S"),
        Row(_SMALLEST, "Q4_K", lambda at: at.model.shares_values or at.model.experts >= 4),
    ],
    Role.KEYS: [
        *_QUERIES_AND_KEYS,
        Row(EVERY, "Q8_0", lambda at: at.model.experts == 8),
        Row(_SMALLEST, "Q4_K", lambda at: at.model.experts == 8),
    ],
    Role.QUERIES: _QUERIES_AND_KEYS,
    Role.ATTENTION_OUTPUT: [
        Row("Q2_K", "Q3_K", lambda at: not at.model.is_falcon),
        Row("IQ3_XXS", "IQ3_S", lambda at: not at.model.is_falcon),
        Row("IQ3_M Q3_K_M", "Q4_K", lambda at: not at.model.is_falcon),
        Row("Q3_K_L", "Q4_K", lambda at: at.model.is_falcon),
        Row("Q3_K_L", "Q5_K", lambda at: not at.model.is_falcon and at.model.experts != 8),
        Row(
            "Q2_K IQ3_XXS IQ3_XS IQ3_S IQ3_M Q3_K_S Q3_K_M Q4_K_S Q4_K_M IQ4_NL IQ4_XS",
            "Q5_K",
            lambda at: not at.model.is_falcon and at.model.experts == 8,
        ),
        Row("IQ1_S IQ1_M", "IQ2_XXS"),
        Row("IQ2_S IQ2_M", "IQ3_S"),
        Row(_SMALLEST, "Q5_K", lambda at: at.model.experts == 8),
    ],
    Role.ATTENTION_GATE: _FINE_IN_MUSE_SPARK,
    Role.LATENT: _FINE_IN_MUSE_SPARK,
    Role.UP: _INNER_LAYERS,
    Role.GATE: _INNER_LAYERS,
    Role.DOWN: [
        Row(_SMALLEST, "Q2_K", lambda at: at.turn < at.among // 8),
        Row("IQ2_S IQ2_M", "IQ3_S", lambda at: at.turn < at.among // 8),
        Row("IQ3_XXS", "Q3_K", lambda at: not at.model.has_imatrix),
        Row("IQ3_XXS", "Q4_K", lambda at: at.in_first(8) and not at.model.has_imatrix),
        Row("IQ3_M", "Q4_K", lambda at: at.in_first(8)),
        Row("IQ3_M", "Q4_K", lambda at: at.is_favoured and at.model.experts == 8),
        Row("Q2_K", "Q3_K"),
        Row("Q2_K_S", "Q4_K", lambda at: at.in_first(8)),
        Row("Q3_K_M", "Q4_K", lambda at: not at.model.is_falcon or at.is_favoured),
        Row("Q3_K_M", "Q5_K", lambda at: at.in_first(16)),
        Row("Q3_K_L", "Q4_K"),
        Row("Q3_K_L", "Q5_K", lambda at: not at.model.is_falcon),
        Row("IQ4_NL IQ4_XS", "Q5_K", lambda at: at.in_first(8) and not at.model.has_imatrix),
        Row("Q4_0", "Q4_1", lambda at: at.in_first(8) and at.model.has_imatrix),
        Row("Q5_0", "Q5_1", lambda at: at.in_first(8) and at.model.has_imatrix),
        Row("Q4_K_S", "Q5_K", lambda at: at.in_first(8) and not at.model.is_falcon),
        Row("Q4_K_M Q5_K_M", "Q6_K", lambda at: at.is_favoured),
        Row(
            "Q4_K_M",
            "Q5_K",
            lambda at: at.is_favoured and at.model.is_falcon and not at.in_first(16),
        ),
    ],
}
# These come after those of every role.
LAST_ROWS = [
    Row("MXFP4_MOE", "Q8_0"),
    Row("MXFP4_MOE", "MXFP4", lambda at: at.is_named("_exps.", "_chexps.")),
    Row(
        EVERY,
        "Q8_0",
        lambda at: (
            at.model.architecture == "glm5-next"
            and at.is_named("attn_q_a", "attn_q_b", "nextn.eh_proj")
        ),
    ),
]


class Mixer:
    """Gives a mix's types. It counts matrices, so it must be asked in llama-quantize's order."""

    def __init__(self, mix: Mix, source: Source, has_imatrix: bool) -> None:
        self._mix, self._traits = mix, _traits(source.metadata, has_imatrix)
        self._main_type = type_named(mix.main_type)
        self._values = sum(role_of(name) is Role.VALUES for name in source.tensors)
        self._seen = Counter[Role]()

    def next_type(self, name: str, role: Role, width: int) -> TensorType:
        traits = self._traits
        number = turn = self._seen[role]
        self._seen[role] += 1
        if role in (Role.UP, Role.GATE, Role.DOWN) and traits.experts > 1:  # a layer has several
            number = max(layer_of(name), 0)
        among = self._values if role is Role.VALUES else traits.layers
        place = Place(traits, name, turn, number, among, width, self._main_type)
        for mixes, kind, applies in [*ROWS.get(role, ()), *LAST_ROWS]:
            if (mixes == EVERY or self._mix.name in mixes.split()) and applies(place):
                place = place._replace(type=type_named(kind))
        return place.type

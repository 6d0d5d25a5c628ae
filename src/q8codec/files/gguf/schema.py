"""GGUF's header, as Construct schemas in either byte order.

    preamble | key, type, value ... | name, layout, offset ... | padding | data

Vocabularies and tensor lists are too long for Construct to walk, so `as_struct` turns a schema into
the equivalent `struct.Struct`, which is many times faster.
"""

import functools
import struct
from enum import IntEnum

from construct import Array, Const, Construct, FormatField, Rebuild, Struct, len_, this

MAGIC = b"GGUF"
VERSION = 3
READABLE_VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32

ALIGNMENT_KEY = "general.alignment"
ARCHITECTURE_KEY = "general.architecture"
FILE_TYPE_KEY = "general.file_type"
IMATRIX_PREFIX = "quantize.imatrix."  # of the keys that say which importance matrix was used
BALANCE_KEY = "quantize.balance.exponent"  # only a balanced model has it
EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"  # without the second, the two are tied
# Pairs of a layer's tensors that newer versions of llama.cpp's converter join into one.
JOINED_TENSORS = {
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
}
JOINED_EXPERTS = {"ffn_gate_up_exps.weight": ("ffn_gate_exps.weight", "ffn_up_exps.weight")}
SPLIT_NUMBER, SPLIT_COUNT, SPLIT_TENSORS = "split.no", "split.count", "split.tensors.count"
SPLIT_KEYS = (SPLIT_NUMBER, SPLIT_COUNT, SPLIT_TENSORS)


class ValueType(IntEnum):
    U8, I8, U16, I16, U32, I32, F32, BOOL, STRING, ARRAY, U64, I64, F64 = range(13)


_NUMBER_FORMATS = {
    "U8": "B", "I8": "b", "U16": "H", "I16": "h", "U32": "L", "I32": "l", "U64": "Q", "I64": "q",
    "F32": "f", "F64": "d", "BOOL": "?",
}  # fmt: skip


class Schema:
    def __init__(self, order: str) -> None:
        self.order, self.big_endian = order, order == ">"
        self.numbers = {
            ValueType[name]: FormatField(order, code) for name, code in _NUMBER_FORMATS.items()
        }
        u32, u64 = self.numbers[ValueType.U32], self.numbers[ValueType.U64]
        self.type_id = self.rank = u32
        self.length = self.offset = self.dimension = u64
        self.preamble = Struct(Const(MAGIC), "version" / u32, "tensors" / u64, "keys" / u64)
        self.array_head = Struct("type" / self.type_id, "count" / self.length)
        self.layout = Struct(
            "rank" / Rebuild(self.rank, len_(this.dimensions)),
            "dimensions" / Array(this.rank, self.dimension),
            "type" / self.type_id,
        )

    def run_of(self, field: FormatField, count: int) -> str:
        """The `struct` format of `count` of one field."""
        return f"{self.order}{count}{field.fmtstr[1:]}"


LITTLE, BIG = Schema("<"), Schema(">")


def _numbers_in(schema: Construct, array_length: int) -> list[FormatField]:
    if isinstance(schema, FormatField):
        return [schema]
    if isinstance(schema, Struct):
        return [number for part in schema.subcons for number in _numbers_in(part, array_length)]
    repeats = array_length if isinstance(schema, Array) else 1
    return _numbers_in(schema.subcon, array_length) * repeats


@functools.cache
def as_struct(schema: Construct, array_length: int = 0) -> struct.Struct:
    """The numbers of a schema in their order, given the length of any array among them."""
    formats = [number.fmtstr for number in _numbers_in(schema, array_length)]
    byte_order = formats[0][0]
    return struct.Struct(byte_order + "".join(code for _, code in formats))


def text_of(data: bytes | bytearray | memoryview) -> str:
    """Bytes that are not UTF-8 become lone surrogates, which `bytes_of` turns back."""
    return str(data, "utf-8", "surrogateescape")


def bytes_of(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment

"""GGUF's header, as Construct schemas in either byte order.

    preamble | key, type, value ... | name, layout, offset ... | padding | data

Vocabularies and tensor lists are too long for Construct to walk, so the reader and the writer
do that with `struct`, in formats taken from the fields here.
"""

from enum import IntEnum

from construct import Const, FormatField, PrefixedArray, Struct

MAGIC = b"GGUF"
VERSION = 3
READABLE_VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32

ALIGNMENT_KEY = "general.alignment"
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
            "dimensions" / PrefixedArray(self.rank, self.dimension), "type" / self.type_id
        )

    def run_of(self, field: FormatField, count: int) -> str:
        """The `struct` format of `count` of one field."""
        return f"{self.order}{count}{field.fmtstr[1:]}"


LITTLE, BIG = Schema("<"), Schema(">")


def text_of(data: bytes | bytearray | memoryview) -> str:
    """Bytes that are not UTF-8 become lone surrogates, which `bytes_of` turns back."""
    return str(data, "utf-8", "surrogateescape")


def bytes_of(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment

"""The layout of a Q8_0 block, stated once; everything else derives from SCHEMA.

byte 0       2                                   34
     +-------+---+---+---+-- ... --+---+---+---+
     | scale | 32 codes, int8                  |     value[i] = scale * code[i]
     +-------+---+---+---+-- ... --+---+---+---+
       fp16, little-endian
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from construct import Array, ConstructError, Float16l, Int8sl, Struct

from q8codec.errors import DataError
from q8codec.formats.schema import dtype_of

SCHEMA = Struct("scale" / Float16l, "codes" / Array(32, Int8sl))


BLOCK_DTYPE = dtype_of(SCHEMA)
BLOCK_BYTES: int = BLOCK_DTYPE.itemsize
BLOCK_VALUES: int = BLOCK_DTYPE["codes"].shape[0]
_FIELDS: Any = BLOCK_DTYPE.fields
SCALE_OFFSET: int = _FIELDS["scale"][1]
CODES_OFFSET: int = _FIELDS["codes"][1]

MAX_CODE = 127
CODE_REACH = MAX_CODE + 0.5  # magnitudes under this many steps round to a code
FP16_OVERFLOW = 65520.0  # the least magnitude that rounds to infinity in fp16
MAGNITUDE_LIMIT = MAX_CODE * FP16_OVERFLOW


class Block(NamedTuple):
    """One Q8_0 block as a value: `Block.parse(data)` reads 34 bytes and `.build()` writes them.

    Both raise a `DataError` for what is not a block.

    Attributes:
        scale: The step between neighbouring values, stored as fp16.
        codes: 32 integers from -128 to 127.

    Example:
        >>> block = q8codec.Block(0.5, range(32))
        >>> block.values[:3], q8codec.Block.parse(block.build()).scale
        ((0.0, 0.5, 1.0), 0.5)
    """

    scale: float
    codes: Sequence[int]

    @classmethod
    def parse(cls, data: Any) -> Self:
        """The block in a buffer of exactly 34 bytes."""
        raw = memoryview(data).tobytes()
        if len(raw) != BLOCK_BYTES:
            raise DataError(f"a block is {BLOCK_BYTES} bytes, not {len(raw)}")
        fields = SCHEMA.parse(raw)
        return cls(fields.scale, tuple(fields.codes))

    def build(self) -> bytes:
        """The block's 34 bytes, with the scale rounded to fp16."""
        try:
            return bytes(SCHEMA.build(self._asdict()))
        except (ConstructError, TypeError):
            raise DataError(
                f"a block needs a scale that fits fp16 and {BLOCK_VALUES} integer codes"
                f" from -128 to 127, not {self}"
            ) from None

    def __bytes__(self) -> bytes:
        return self.build()

    @property
    def values(self) -> tuple[float, ...]:
        """The decoded values. Each product is exact, in float32 as well."""
        return tuple(self.scale * code for code in self.codes)

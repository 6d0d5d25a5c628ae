"""Two 4-bit codes to a byte: the first in the high half, signed ones in two's complement."""

import numpy as np

from q8codec.codec.array_types import Values
from q8codec.codec.arrays import Array, as_array
from q8codec.errors import DataError
from q8codec.lab.inputs import whole


def _whole_numbers(numbers: Values, role: str, allowed: range) -> Array:
    flat = as_array(numbers, f"the {role}s").ravel()
    valid = np.isin(flat, allowed)
    if not valid.all():
        index = int(valid.argmin())
        raise DataError(
            f"{role} {flat[index]} at index {index} is not from {allowed[0]} to {allowed[-1]}"
        )
    return flat


def pack_nibbles(codes: Values, *, signed: bool = False) -> bytes:
    """Pack 4-bit codes two to a byte, with the first in the high half.

    Args:
        codes: Whole numbers from 0 to 15, or from -8 to 7 if they are signed.
        signed: Whether the codes are signed. They are then stored in two's complement.

    Returns:
        The bytes. An odd number of codes is padded with a zero.

    Raises:
        DataError: A code does not fit 4 bits.

    Example:
        >>> q8codec.lab.pack_nibbles([11, 6]).hex()
        'b6'
    """
    flat = _whole_numbers(codes, "code", range(-8, 8) if signed else range(16))
    halves = np.append(flat, [0] * (flat.size % 2)).astype(np.int8).view(np.uint8) & 0xF
    return bytes((halves[::2] << 4 | halves[1::2]).tobytes())


def unpack_nibbles(
    data: bytes | bytearray | Values, count: int | None = None, *, signed: bool = False
) -> list[int]:
    """Undo `pack_nibbles`.

    Args:
        data: Bytes, or whole numbers from 0 to 255 of any type.
        count: How many codes there are. Give it to drop the padding after an odd number.
        signed: Whether the codes are signed.

    Returns:
        The codes.

    Raises:
        DataError: An item is not a byte, or the bytes do not hold `count` codes.

    Example:
        >>> q8codec.lab.unpack_nibbles(bytes([0xB6, 0x70]), 3)
        [11, 6, 7]
    """
    numbers = np.frombuffer(data, np.uint8) if isinstance(data, bytes | bytearray) else data
    packed = _whole_numbers(numbers, "byte", range(256)).astype(np.uint8)
    if count is not None and (whole(count, "the count", 0) + 1) // 2 != packed.size:
        raise DataError(f"{packed.size} bytes do not hold {count} codes")
    codes = np.column_stack([packed >> 4, packed & 0xF]).ravel()[:count].astype(int)
    return list(((codes ^ 8) - 8 if signed else codes).tolist())

"""Two 4-bit codes to a byte: the first in the high half, signed ones in two's complement."""

from collections.abc import Sequence

import numpy as np

from q8codec.errors import DataError


def pack_nibbles(codes: Sequence[int], *, signed: bool = False) -> bytes:
    """An odd count is padded with a zero."""
    flat, least = np.ravel(codes), -8 if signed else 0
    valid = np.isin(flat, range(least, least + 16))
    if not valid.all():
        index = int(valid.argmin())
        raise DataError(f"code {flat[index]} at index {index} is not from {least} to {least + 15}")
    halves = np.append(flat, [0] * (flat.size % 2)).astype(np.int8).view(np.uint8) & 0xF
    return bytes((halves[::2] << 4 | halves[1::2]).tobytes())


def unpack_nibbles(data: bytes, count: int | None = None, *, signed: bool = False) -> list[int]:
    """`count` drops the padding of an odd number of codes."""
    packed = np.frombuffer(bytes(data), np.uint8)
    if count is not None and (count < 0 or (count + 1) // 2 != packed.size):
        raise DataError(f"{packed.size} bytes do not hold {count} codes")
    codes = np.column_stack([packed >> 4, packed & 0xF]).ravel()[:count].astype(int)
    return list(((codes ^ 8) - 8 if signed else codes).tolist())

"""Q8_0 as a Zarr 3 array-to-bytes codec. spec/zarr.md specifies what is stored."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from q8codec.codec.arrays import Array, packed_shape
from q8codec.codec.decoding import decode
from q8codec.codec.encoding import encode
from q8codec.codec.rewriting import rewrite
from q8codec.errors import DataError, missing_extra, naming

try:
    from zarr.abc.codec import ArrayBytesCodec
    from zarr.core.array_spec import ArraySpec
    from zarr.core.buffer import Buffer, NDBuffer, cpu
except ImportError:
    raise missing_extra("the Zarr codec", "zarr") from None

NAME = "q8codec.q8_0"
VERSION = 1

_WORTH_A_THREAD = 1 << 19
_FLOAT16_MAX = np.finfo(np.float16).max
Result = TypeVar("Result")


class _Decoded(cpu.NDBuffer):
    """A chunk that remembers its stored bytes.

    To write part of a chunk, Zarr decodes it, changes a copy, and encodes that copy. It tells a
    codec nothing more unless there is no compressor, so the copy carries the bytes to `rewrite`.
    """

    stored: Array | None = None

    def copy(self) -> Self:
        twin = super().copy()
        twin.stored = self.stored
        return twin


def _values_of(packed: Array, spec: ArraySpec) -> Array:
    values, dtype = decode(packed, spec.shape, threads=1), spec.dtype.to_native_dtype()
    if dtype.itemsize == 2:  # rounding a scale up can carry the largest float16 past its range
        values.clip(-_FLOAT16_MAX, _FLOAT16_MAX, out=values)
    return values.astype(dtype, copy=False)


async def _in_thread_if_large(
    work: Callable[[Any, ArraySpec], Result], chunk: Any, spec: ArraySpec
) -> Result:
    if math.prod(spec.shape) < _WORTH_A_THREAD:
        return work(chunk, spec)
    return await asyncio.to_thread(work, chunk, spec)


@dataclass(frozen=True)
class Q8Codec(ArrayBytesCodec):
    """Stores each chunk as plain Q8_0 blocks: `zarr.create_array(..., serializer=Q8Codec())`."""

    is_fixed_size = True

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        if data != cls().to_dict():
            raise DataError(f"cannot read the codec {data}: this q8codec knows {cls().to_dict()}")
        return cls()

    def to_dict(self) -> dict[str, Any]:
        return {"name": NAME, "configuration": {"version": VERSION}}

    def evolve_from_array_spec(self, array_spec: ArraySpec) -> Self:
        # Unlike validate(), this is also called inside shards, and sees the fill value.
        dtype = array_spec.dtype.to_native_dtype()
        if dtype.kind != "f":
            raise DataError(f"Q8_0 holds float16, float32 or float64 arrays, not {dtype}")
        if not array_spec.shape:
            raise DataError("Q8_0 holds rows of values, not an array of no dimensions")
        if array_spec.fill_value != 0:
            raise DataError(
                f"Q8_0 needs fill_value=0, not {array_spec.fill_value}: Zarr fills out partly"
                " written chunks with it, where it would set the scale of real values"
            )
        return self

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ArraySpec) -> int:
        return math.prod(packed_shape(chunk_spec.shape, pad=True))

    def _decode_sync(self, chunk: Buffer, spec: ArraySpec) -> NDBuffer:
        packed = chunk.as_numpy_array()
        decoded = _Decoded.from_numpy_array(_values_of(packed, spec))
        decoded.stored = packed
        return decoded

    def _encode_sync(self, chunk: NDBuffer, spec: ArraySpec) -> Buffer:
        values = chunk.as_numpy_array()
        with naming(f"in a chunk of shape {spec.shape}"):
            if isinstance(chunk, _Decoded) and chunk.stored is not None:
                packed = rewrite(values, _values_of(chunk.stored, spec), chunk.stored)
            else:
                packed = encode(values, pad=True, threads=1)
        return spec.prototype.buffer.from_array_like(packed.reshape(-1))

    async def _decode_single(self, chunk_data: Buffer, chunk_spec: ArraySpec) -> NDBuffer:
        return await _in_thread_if_large(self._decode_sync, chunk_data, chunk_spec)

    async def _encode_single(self, chunk_data: NDBuffer, chunk_spec: ArraySpec) -> Buffer:
        return await _in_thread_if_large(self._encode_sync, chunk_data, chunk_spec)

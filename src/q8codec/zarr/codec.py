"""`Q8Codec`: what Zarr calls."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np
from zarr.abc.codec import ArrayBytesCodec
from zarr.core.array_spec import ArraySpec
from zarr.core.buffer import Buffer, NDBuffer

from q8codec.codec.arrays import packed_shape
from q8codec.codec.decoding import decode
from q8codec.codec.encoding import encode
from q8codec.errors import DataError, naming
from q8codec.zarr.chunks import DecodedChunk
from q8codec.zarr.surroundings import (
    UNSEEN,
    Surroundings,
    metadata_being_built,
    pipeline_fault,
    surroundings_of,
)

NAME = "q8codec.q8_0"
VERSION = 1

_VALUES_WORTH_A_THREAD = 1 << 19
_FLOAT16_MAX = np.finfo(np.float16).max
Result = TypeVar("Result")


class _Entry(dict[str, Any]):
    """The codec's JSON. A ShardingCodec pickles nothing else, so the surroundings go with it."""

    surroundings: Surroundings


async def _in_thread_if_large(
    work: Callable[[Any, ArraySpec], Result], chunk: Any, spec: ArraySpec
) -> Result:
    if math.prod(spec.shape) < _VALUES_WORTH_A_THREAD:
        return work(chunk, spec)
    return await asyncio.to_thread(work, chunk, spec)


@dataclass(frozen=True, eq=False)
class Q8Codec(ArrayBytesCodec):
    """Stores each chunk of a Zarr array as plain Q8_0 blocks. It takes no arguments.

    Raises:
        DataError: When the array is created, if it is not of floats or its fill value is not 0.
            When it is written, for a value that Q8_0 cannot hold, for a write to part of a block
            whose other values are not all zero, or for a layout that docs/zarr.md lists as
            read-only.

    Example:
        >>> import zarr
        >>> array = zarr.create_array({}, shape=(4, 32), dtype="float32", serializer=Q8Codec())
        >>> array[1] = 127
        >>> array[:, 0].tolist()
        [0.0, 127.0, 0.0, 0.0]
    """

    is_fixed_size = True
    _surroundings: Surroundings = field(default=UNSEEN, repr=False, kw_only=True)

    def __eq__(self, other: object) -> bool:
        # A ShardingCodec keeps the result of `evolve_from_array_spec` only if it differs from the
        # codec that it has. At any other time, its surroundings are no part of its identity.
        return isinstance(other, Q8Codec) and (
            self._surroundings is other._surroundings or metadata_being_built() is None
        )

    def __hash__(self) -> int:
        return hash(NAME)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        # Any entry may say whether a reader must understand it, and we do.
        entry = {key: value for key, value in data.items() if key != "must_understand"}
        if entry != cls().to_dict():
            raise DataError(
                f"cannot read the codec {data}: this release reads only {cls().to_dict()}"
            )
        return cls(_surroundings=data.surroundings if isinstance(data, _Entry) else UNSEEN)

    def to_dict(self) -> dict[str, Any]:
        entry = _Entry(name=NAME, configuration={"version": VERSION})
        entry.surroundings = self._surroundings
        return entry

    def evolve_from_array_spec(self, array_spec: ArraySpec) -> Self:
        # Unlike validate(), this is also called inside shards, and sees the fill value.
        dtype = array_spec.dtype.to_native_dtype()
        if dtype.kind != "f":
            raise DataError(f"Q8_0 holds float16, float32 or float64 arrays, not {dtype}")
        if not array_spec.shape:
            raise DataError("Q8_0 holds rows of values, not an array of no dimensions")
        if array_spec.fill_value != 0:
            raise DataError(
                f"Q8_0 needs fill_value=0, not {array_spec.fill_value}, because the fill value"
                " would set the scale of the real values beside it. With"
                ' xarray, put "fill_value": 0 in the variable\'s encoding'
            )
        # A layout that cannot be written is refused later, because opening comes here too.
        if metadata := metadata_being_built():
            return replace(self, _surroundings=surroundings_of(metadata, dtype.itemsize))
        return self

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ArraySpec) -> int:
        return math.prod(packed_shape(chunk_spec.shape, pad=True))

    def _require_writable(self) -> None:
        if refusal := self._surroundings.refusal() or pipeline_fault():
            raise DataError(f"this array can be read but not written: {refusal}")

    def _decode_sync(self, chunk: Buffer, spec: ArraySpec) -> NDBuffer:
        packed, dtype = chunk.as_numpy_array(), spec.dtype.to_native_dtype()
        values = decode(packed, spec.shape, threads=1)
        if dtype.itemsize == 2:  # rounding a scale up can carry the largest float16 past its range
            values.clip(-_FLOAT16_MAX, _FLOAT16_MAX, out=values)
        return DecodedChunk.of(values.astype(dtype, copy=False), packed)

    def _encode_sync(self, chunk: NDBuffer, spec: ArraySpec) -> Buffer:
        self._require_writable()
        return _encode_chunk(chunk, spec)

    async def _decode_single(self, chunk_data: Buffer, chunk_spec: ArraySpec) -> NDBuffer:
        return await _in_thread_if_large(self._decode_sync, chunk_data, chunk_spec)

    async def _encode_single(self, chunk_data: NDBuffer, chunk_spec: ArraySpec) -> Buffer:
        self._require_writable()  # here, because another thread would not see our callers
        return await _in_thread_if_large(_encode_chunk, chunk_data, chunk_spec)


def _encode_chunk(chunk: NDBuffer, spec: ArraySpec) -> Buffer:
    with naming(f"in a chunk of shape {spec.shape}"):
        packed = encode(chunk.as_numpy_array(), pad=True, threads=1)
    if isinstance(chunk, DecodedChunk):
        packed = chunk.merged_with_stored(packed)
    return spec.prototype.buffer.from_array_like(packed.reshape(-1))

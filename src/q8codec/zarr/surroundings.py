"""Arrays that can be read but not written, and why.

Zarr tells a codec nothing of the codecs around it, though some of them decide whether a write is
safe. The only place to learn of them is the call stack, which this module alone looks at.
"""

import base64
import math
import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

from zarr.abc.codec import ArrayArrayCodec, Codec
from zarr.codecs import ShardingCodec, TransposeCodec
from zarr.core.metadata import ArrayV3Metadata

from q8codec.codec.arrays import Shape, blocks_in_row, packed_shape
from q8codec.formats.q8_0.layout import BLOCK_VALUES

_LARGE_ARRAY_VALUES = 10_000
_MARKER_ATTRIBUTES = "_FillValue", "missing_value"  # as the CF conventions and xarray name them
_WHOLE_SHARD_ENCODERS = {
    getattr(ShardingCodec, name).__code__
    for name in ("_encode_single", "_encode_sync")
    if hasattr(ShardingCodec, name)
}
_REWRITES_SHARDS = "makes Zarr encode a whole shard again on every write, so that values drift"


@dataclass(frozen=True, eq=False)
class Surroundings:
    """What an array's metadata says about writing to it."""

    fault: str | None  # of its codecs and chunks
    attributes: Mapping[str, Any]  # Zarr's own dict: xarray fills it after it creates the array

    def refusal(self) -> str | None:
        return self.fault or _marker_fault(self.attributes)


# What a codec starts with, so that only an array whose metadata it has seen can be written.
UNSEEN = Surroundings("q8codec cannot see the array's codecs in this version of Zarr", {})


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def metadata_being_built() -> Mapping[str, Any] | None:
    """The variables of Zarr's constructor of array metadata, if that has called us."""
    constructor = ArrayV3Metadata.__init__.__code__
    return next((frame.f_locals for frame in _callers() if frame.f_code is constructor), None)


def surroundings_of(metadata: Mapping[str, Any], item_size: int) -> Surroundings:
    """`metadata` comes from `metadata_being_built`."""
    names = "codecs_parsed_partial", "shape_parsed", "chunk_grid_parsed", "attributes_parsed"
    try:
        codecs, shape, grid, attributes = (metadata[name] for name in names)
    except KeyError:  # reading must go on working
        return UNSEEN
    fault = _hiding_fault(codecs)
    if not fault and hasattr(grid, "chunk_shape"):  # a rectilinear grid has no single one
        fault = _size_fault(codecs, shape, grid.chunk_shape, item_size)
    return Surroundings(fault, attributes)


def pipeline_fault() -> str | None:
    """Zarr's fused pipeline encodes whole shards for some stores, whatever the metadata says."""
    if any(frame.f_code in _WHOLE_SHARD_ENCODERS for frame in _callers()):
        return (
            f"with these shards and this store, the chosen codec pipeline {_REWRITES_SHARDS}."
            ' Set "codec_pipeline.path" to "zarr.core.codec_pipeline.BatchedCodecPipeline"'
        )
    return None


def _hiding_fault(codecs: Sequence[Codec]) -> str | None:
    """Whether a codec keeps `DecodedChunk` from seeing which values a write selects."""
    for codec in codecs:
        if isinstance(codec, ShardingCodec):
            if len(codecs) == 1:
                return _hiding_fault(codec.codecs)
            return (
                f"a compressor or filter around a ShardingCodec {_REWRITES_SHARDS}. Create the"
                " array with serializer=Q8Codec() and shards=, or with compressors=None"
            )
    for codec in codecs:
        if isinstance(codec, ArrayArrayCodec) and not isinstance(codec, TransposeCodec):
            return (
                f"the filter {type(codec).__name__} hides which values a write selects, so their"
                " neighbours would drift. Create the array with no filter but TransposeCodec"
            )
    return None


def _size_fault(codecs: Sequence[Codec], shape: Shape, chunk: Shape, item_size: int) -> str | None:
    """Whether rows are so short that their padding makes them larger than plain values."""
    while isinstance(codecs[0], ShardingCodec):
        chunk, codecs = codecs[0].chunk_shape, codecs[0].codecs
    if len(chunk) != len(shape):
        return None  # Zarr is about to refuse this itself
    axes = list(range(len(shape)))
    for codec in codecs:
        if isinstance(codec, TransposeCodec):
            axes = [axes[axis] for axis in codec.order]
    block_axis = axes[-1]
    width, array_width = chunk[block_axis], shape[block_axis]
    # A small array may be narrower than its chunks, because it may be about to grow.
    if array_width < min(width, BLOCK_VALUES) and math.prod(shape) >= _LARGE_ARRAY_VALUES:
        width = array_width
    (row_bytes,) = packed_shape((width,), pad=True)
    if row_bytes <= width * item_size:
        return None
    return (
        f"Q8_0 pads each row of a chunk to a multiple of {BLOCK_VALUES} values, so rows of {width}"
        f" would take {row_bytes / (width * item_size):.1f} times the room of plain values."
        f" Create the array with {_wider_layout(shape, chunk, block_axis)}"
    )


def _wider_layout(shape: Shape, chunk: Shape, block_axis: int) -> str:
    lengths = [length or math.inf for length in shape]  # an empty axis is there to grow
    is_too_short = lengths[block_axis] < BLOCK_VALUES <= max(lengths)
    long_axis = lengths.index(max(lengths)) if is_too_short else block_axis
    sides = list(chunk)
    sides[long_axis] = blocks_in_row(chunk[long_axis]) * BLOCK_VALUES
    if not is_too_short:
        return f"chunks={tuple(sides)}"
    order = [*(axis for axis in range(len(shape)) if axis != long_axis), long_axis]
    new_shape, new_chunk = (tuple(old[axis] for axis in order) for old in (shape, sides))
    return f"its longest axis last and no filters: shape={new_shape}, chunks={new_chunk}"


def _marker_fault(attributes: Mapping[str, Any]) -> str | None:
    for name in _MARKER_ATTRIBUTES:
        given = attributes.get(name)
        markers = given if isinstance(given, list | tuple) else [given]  # CF allows several
        for marker in filter(math.isfinite, map(_marker_value, markers)):
            return (
                f"its attribute {name} marks missing values with {marker:g}. Q8_0 would not give"
                " a marker back exactly, and a large one sets the scale of its real neighbours."
                " Store 0 for missing values and a mask beside them, and leave the attribute out"
            )
    return None


def _marker_value(attribute: Any) -> float:
    """NaN if it is no number. xarray writes `_FillValue` as a float64 in base64."""
    with suppress(TypeError, ValueError):
        return float(attribute)
    with suppress(TypeError, ValueError, struct.error):
        return float(*struct.unpack("<d", base64.b64decode(attribute)))
    return math.nan

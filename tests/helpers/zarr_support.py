"""What the tests of the Zarr codec share."""

import asyncio

import pytest
from zarr.core import codec_pipeline
from zarr.core.sync import sync

import zarr
from q8codec import decode, encode
from q8codec.zarr import Q8Codec

PIPELINES = [
    f"{codec_pipeline.__name__}.{name}"
    for name in ("BatchedCodecPipeline", "FusedCodecPipeline")
    if hasattr(codec_pipeline, name)
]
despite_zarrs_advice = pytest.mark.filterwarnings(
    "ignore:Combining a `sharding_indexed`", "ignore:Numcodecs codecs are not"
)


def create(store, shape, chunks, dtype="f4", **options):
    options = {"serializer": Q8Codec()} | options
    return zarr.create_array(store, shape=shape, chunks=chunks, dtype=dtype, **options)


def through_q8_0(x):
    return decode(encode(x, pad=True), x.shape)


def finish_writes():
    """When one chunk of a write fails, Zarr goes on with the others in the background."""

    async def wait():
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.gather(*others, return_exceptions=True)

    sync(wait())

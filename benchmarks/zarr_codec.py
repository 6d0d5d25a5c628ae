"""The Zarr codec beside uncompressed float32."""

from functools import partial

import numpy as np

import zarr
from harness import heading, race, scratch, versus, weights
from q8codec import decode, encode
from q8codec.zarr import Q8Codec

heading("Work", "q8codec", "Peer", "Peer's time", "Speed-up")
with scratch() as folder:
    x = weights(65536, 768)
    for label, layout in [
        ("12 MB chunks", {"chunks": (4096, 768)}),
        ("200 kB chunks", {"chunks": (64, 768)}),
        ("sharded", {"chunks": (256, 768), "shards": (8192, 768)}),
        ("12 MB chunks and zstd", {"chunks": (4096, 768), "compressors": "auto"}),
    ]:
        common = {"shape": x.shape, "dtype": "f4", "overwrite": True, "compressors": None}
        ours = zarr.create_array(folder / "q8", serializer=Q8Codec(), **common | layout)
        plain = zarr.create_array(folder / "f32", **common | layout | {"compressors": None})
        ours[:] = plain[:] = x
        assert np.array_equal(ours[:], decode(encode(x)))
        work = {"write": ("__setitem__", ..., x), "read": ("__getitem__", ...)}
        if label == "200 kB chunks":
            work["write one row"] = "__setitem__", 5, x[6]
        for name, (method, *arguments) in work.items():
            time, other = race(
                *(partial(getattr(array, method), *arguments) for array in (ours, plain))
            )
            versus(f"Zarr {name}, {label}", time, "uncompressed float32", other)

"""Q8_0 as a Zarr 3 array-to-bytes codec. spec/zarr.md specifies what is stored.

Every stored block has the reference's bytes for the values that were written to it. A write that
cannot keep this promise is refused before its chunk changes: `chunks` judges single writes, and
`surroundings` judges arrays as a whole.
"""

from q8codec.errors import missing_extra

try:
    from q8codec.zarr.codec import Q8Codec
except ImportError as error:
    raise missing_extra("the Zarr codec", "zarr") from error

__all__ = ["Q8Codec"]

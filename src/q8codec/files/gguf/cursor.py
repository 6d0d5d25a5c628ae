"""A position in a GGUF header, whose bytes are read from the file as they are needed."""

import struct
from typing import Any

from q8codec.errors import DamagedFileError
from q8codec.files import limits
from q8codec.storage.stores import InputFile

# Each read doubles what is loaded, so a remote header costs few requests, and under twice its size.
_LEAST_READ, _MOST_READ = 4 << 10, 4 << 20


class Cursor:
    """No length is trusted: bytes are read only if the file has them and the limit allows them."""

    def __init__(self, file: InputFile) -> None:
        self.file = file
        self.data = bytearray()  # the file's start, as far as it has been read
        self.position = 0
        self.place = "the preamble"  # what is being read, for messages

    def require_room(self, end: int) -> None:
        if end > self.file.size:
            raise DamagedFileError(
                f"truncated: the file ends at byte {self.file.size:,}, in {self.place};"
                f" at least {end - self.file.size:,} bytes are missing"
            )
        if end > limits.GGUF_HEADER_BYTES:
            raise limits.exceeded(
                end, limits.GGUF_HEADER_BYTES, f"the header's size at {self.place}"
            )

    def load(self, end: int) -> None:
        """Make `data` reach `end` at least."""
        while (loaded := len(self.data)) < end:
            self.require_room(end)
            step = min(max(loaded, end - loaded, _LEAST_READ), _MOST_READ)
            size = min(step, self.file.size - loaded, limits.GGUF_HEADER_BYTES - loaded)
            self.data += self.file.read(loaded, size).data

    def skip(self, size: int) -> int:
        """Move past this many bytes, and give the position of the first."""
        start = self.position
        self.position += size
        self.load(self.position)
        return start

    def take(self, size: int) -> bytearray:
        start = self.skip(size)
        return self.data[start : self.position]

    def unpack(self, fields: struct.Struct) -> tuple[Any, ...]:
        return fields.unpack_from(self.data, self.skip(fields.size))

"""A Fortran-ordered array in a file, read in C order a large piece at a time."""

import math
import weakref
from collections.abc import Iterable

import numpy as np

from q8codec.codec.arrays import Array, Shape
from q8codec.codec.pieces import boxed, copy_values
from q8codec.storage.stores import Extent, Store, file_error

_HELD_BYTES = 24 << 20
_WINDOW_BYTES = 1 << 20
_GAP_WORTH_A_CALL = 32 << 10  # reading through fewer bytes costs less than another read
_NOTHING: Array = np.empty(0)


class _LocalCopy(Store):
    """Remote bytes in a temporary file, so that they are fetched once for any number of passes."""

    def __init__(self, store: Store, offset: int, size: int) -> None:
        import tempfile

        try:
            self._offset, self._file = offset, tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            for start in range(0, size, _HELD_BYTES):
                self._file.write(store.read(offset + start, min(_HELD_BYTES, size - start)).data)
            self._file.flush()
        except OSError as error:
            raise file_error("write", "a temporary file (TMPDIR says where)", error) from None

    def read_into(self, buffer: Array, offset: int) -> None:
        self._file.seek(offset - self._offset)
        self._file.readinto(buffer.data)


class FortranStore(Store):
    sequential = True

    def __init__(self, store: Store, offset: int, shape: Shape, itemsize: int) -> None:
        self.file, self._store, self._offset, self._shape = store.file, store, offset, shape
        self._dtype = np.dtype(f"u{itemsize}")
        self._strides = tuple(itemsize * math.prod(shape[:axis]) for axis in range(len(shape)))
        self._first, self._held = 0, _NOTHING
        self.is_remote, self._nbytes = store.is_remote, itemsize * math.prod(shape)
        self._copy: Store | None = None

    def extents(self, offset: int, size: int) -> Iterable[Extent]:
        """The first row already has a value in every part of the file."""
        return () if offset else self._store.extents(self._offset, self._nbytes)

    def _gather(self, out: Array, offset: int) -> None:
        """Fill a box of the array, which may have lost its last axes, in the file's order."""
        strides = self._strides[: out.ndim]
        reach = out.itemsize + sum(
            (n - 1) * step for n, step in zip(out.shape, strides, strict=True)
        )
        count, step = out.shape[-1], strides[-1]
        inner_reach = reach - (count - 1) * step
        if out.ndim > 1 and (inner_reach > _WINDOW_BYTES or step - inner_reach > _GAP_WORTH_A_CALL):
            for i in range(count):
                self._gather(out[..., i], offset + i * step)
            return
        source = self._copy or self._store
        together = max(1, _WINDOW_BYTES // step)
        for i in range(0, count, together):
            part = out[..., i : i + together]
            window = source.read(offset + i * step, inner_reach + (part.shape[-1] - 1) * step)
            part[...] = np.ndarray(part.shape, out.dtype, window.data, strides=strides)

    def _load(self, first: int) -> Array:
        size = min(_HELD_BYTES // self._dtype.itemsize, math.prod(self._shape) - first)
        row = math.prod(self._shape[1:])
        if (first + size) % row < size:  # end on a row: part of one would cost another pass
            size -= (first + size) % row
        run = np.empty(size, self._dtype)
        if self.is_remote and not self._copy:
            self._copy = _LocalCopy(self._store, self._offset, self._nbytes)
        for box, part in boxed(run, self._shape, first):
            stored = np.empty(part.shape, self._dtype, order="F")
            corner = sum(side.start * step for side, step in zip(box, self._strides, strict=True))
            self._gather(stored, self._offset + corner)
            copy_values(part, stored)
        if first + size == math.prod(self._shape):
            self._copy = None
        return run

    def read_into(self, buffer: Array, offset: int) -> None:
        wanted, item = buffer.view(self._dtype), offset // self._dtype.itemsize
        while wanted.size:
            if not 0 <= item - self._first < self._held.size:
                self._held = _NOTHING  # frees the last before the next is made
                self._first, self._held = item, self._load(item)
            count = min(wanted.size, self._first + self._held.size - item)
            wanted[:count] = self._held[item - self._first :][:count]
            wanted, item = wanted[count:], item + count
        if item == math.prod(self._shape):
            self._held = _NOTHING  # an archive may hold many such arrays

"""What our encoder makes of some blocks when their values are nudged.

Another build of llama.cpp rounds its sums otherwise, so it can choose otherwise where a choice is
close. Nudging the values makes our own encoder take those other choices. A few ties survive any
nudge, because the search itself sets them up, and only an encoder that fuses breaks those.
"""

from contextlib import suppress

import numpy as np

from q8codec.codec.arrays import BYTE, Array
from q8codec.codec.comparing import FloatRun
from q8codec.codec.importance import Importance
from q8codec.codec.packer import Packer
from q8codec.codec.runs import padded_shape, recast_run, widened
from q8codec.errors import DataError
from q8codec.formats.encoder import MakeWeights
from q8codec.formats.floats import BFLOAT16, FLOAT16, FLOAT32
from q8codec.judging.block_errors import Errors, Run, in_rows, judged_values, measure

FINE, COARSE = 2.0**-20, 2.0**-8  # the most that a nudge changes a value by, as a share of it


def fused(packer: Packer) -> Packer | None:
    """The same encoder, compiled to fuse products with sums, if it can be."""
    compile = packer.encoder.compile_fused
    return packer._replace(encoder=packer.encoder._replace(compile=compile)) if compile else None


def _shares(nudges: range, width: int) -> Array:
    """A row of numbers from -1 to 1 for each nudge. An even one moves all its values alike."""
    numbers = np.array(nudges, np.uint32)[:, None]
    bits = (np.arange(width, dtype=np.uint32) * (numbers & 1) << 10) + numbers
    for _ in range(2):  # a hash, which gives the same on every system
        bits *= np.uint32(0x9E3779B1)
        bits ^= bits >> 15
    return bits.view(np.int32).astype(np.float32) * np.float32(2.0**-31)


class Excerpt:
    """Some blocks of a run, as an array of their own that is encoded as they were.

    It is one row of those blocks or, if a block depends on its row, a stack of their rows.
    """

    def __init__(self, run: Run, blocks: Array) -> None:
        packer, (values, self._form) = run.packer, run.source
        self._run, block = run, judged_values(packer.format)
        self._unit = max(packer.unit(run.shape), block)
        units, within = np.divmod(blocks, self._unit // block)
        self._units, picked = np.unique(units, return_inverse=True)
        self._rows = len(self._units) if packer.encoder.whole_rows else 1
        self._stored = in_rows(values, self._unit)[self._units].reshape(self._rows, 1, -1)
        self._blocks = picked * (self._unit // block) + within
        importance = packer.importance and Importance(self._rows, self._weights_of)
        self._packer = packer._replace(importance=importance)

    def _weights_of(self, make_weights: MakeWeights, row: int) -> Array:
        packer, _, first, shape = self._run
        assert packer.importance
        padded = padded_shape(shape, packer.format)
        matrix_size = int(np.prod(padded)) // packer.importance.matrices
        weights = []
        for unit in self._units.reshape(self._rows, -1)[row].tolist():
            matrix, position = divmod(first + unit * self._unit, matrix_size)
            columns = packer.importance.weights_of(make_weights, matrix).reshape(-1)
            weights.append(columns[position % padded[-1] :][: self._unit])
        return np.concatenate(weights)

    def nudged(self, nudges: range, size: float, *, fusing: bool = False) -> Errors:
        """The errors against the true values, with a row for each nudge. Nudge 0 moves nothing."""
        packer = (fusing and fused(self._packer)) or self._packer
        true = FloatRun(self._stored.repeat(len(nudges), axis=1), self._form)
        if nudges == range(1):
            return self._errors(packer, true, true)
        floats = widened(self._stored, self._form).astype(np.float32)
        moved = floats + floats * (_shares(nudges, floats.shape[-1]) * np.float32(size))
        if size == COARSE and self._form in (FLOAT16, BFLOAT16):
            # These can hold so coarse a nudge, which spares compiling the encoder for float32.
            narrow = true.values.copy()
            with suppress(DataError):
                recast_run(moved, FLOAT32, narrow, self._form, 0, moved.shape)
            return self._errors(packer, FloatRun(narrow, self._form), true)
        return self._errors(packer, FloatRun(moved, FLOAT32), true)

    def _errors(self, packer: Packer, given: FloatRun, true: FloatRun) -> Errors:
        format, (rows, count, _) = packer.format, given.values.shape
        packed = np.empty(given.values.size // format.block_values * format.block_bytes, BYTE)
        try:
            packer.pack(*given, packed, 0, given.values.shape)
        except DataError:  # a nudge carried a value past what the type holds
            return Errors(*np.zeros((3, 1, len(self._blocks)), np.float32))
        figures = np.reshape(measure(format, true, packed)[0], (3, rows, count, -1))
        return Errors(*figures.swapaxes(1, 2).reshape(3, count, -1)).of(self._blocks)

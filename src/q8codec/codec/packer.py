"""A format with one of its encoders: all that is needed to turn runs of values into blocks."""

import functools
import math
from typing import NamedTuple, get_args

import numpy as np

from q8codec.codec.arrays import BYTE, Array, Shape
from q8codec.codec.importance import Importance, keeping_idle_columns
from q8codec.codec.runs import index_text, name_of, padded_shape, require_buffers, widened
from q8codec.codec.threads import MEMORY_BOUND
from q8codec.errors import DataError
from q8codec.formats.encoder import Encoder, Method
from q8codec.formats.floats import Float
from q8codec.formats.format import BlockFormat
from q8codec.formats.registry import ENCODED_FORMATS, encoders_of, format_named
from q8codec.jit.program import DONE


class Packer(NamedTuple):
    """A run starts at flat position `first` of an array of `shape`, as in runs.py."""

    format: BlockFormat
    encoder: Encoder
    importance: Importance | None = None  # if the encoder takes weights

    @property
    def cost(self) -> int:
        """Of a value that is also read from a file, which even the cheapest encoder waits for."""
        return max(self.encoder.cost, MEMORY_BOUND)

    def unit(self, shape: Shape) -> int:
        """Every run must be a multiple of this many values."""
        row = padded_shape(shape, self.format)[-1] if self.encoder.whole_rows else 0
        return row or self.format.block_values

    def pack(
        self, run: Array, form: Float, packed: Array, first: int, shape: Shape, stream: bool = False
    ) -> None:
        """Fill the start of `packed` with the run's blocks."""
        format, encoder, importance = self.format, self.encoder, self.importance
        unit = format.block_values * form.size
        blocks = require_buffers(run, unit, packed, format.block_bytes, stream)
        if importance:
            self._pack_weighted(importance, run.reshape(-1), form, packed.reshape(-1), first, shape)
        elif encoder.weights:
            raise ValueError("this encoder needs importances")
        elif (stop := encoder.compile(form, stream)(run, packed, blocks)) != DONE:
            raise self.refusal(run, form, stop, first, shape)

    def _pack_weighted(
        self,
        importance: Importance,
        run: Array,
        form: Float,
        packed: Array,
        first: int,
        shape: Shape,
    ) -> None:
        """The run is cut where one matrix of a stack ends and the next begins."""
        format, encoder, _ = self
        padded, unit = padded_shape(shape, format), self.unit(shape)
        if not encoder.weights or first % unit or run.size % unit:
            raise ValueError(f"importances need a weighted encoder, and runs of {unit} values")
        row_blocks = padded[-1] // format.block_values
        matrix_size = math.prod(padded) // importance.matrices
        make_weights = encoder.weights
        if encoder.method == "reference":  # our own search gives every column some weight
            make_weights = keeping_idle_columns(make_weights, format.lost_group)
        while run.size:
            matrix, offset = divmod(first, matrix_size)
            weights = importance.weights_of(make_weights, matrix)
            if weights.size != padded[-1] or not weights.flags.c_contiguous:
                raise ValueError(f"a row's weights must be {padded[-1]} contiguous numbers")
            size = min(run.size, matrix_size - offset)
            blocks, first_block = size // format.block_values, first // format.block_values
            search = encoder.compile(form, False)
            if (stop := search(run, packed, blocks, weights, row_blocks, first_block)) != DONE:
                raise self.refusal(run[:size], form, stop, first, shape)
            run, packed, first = run[size:], packed[blocks * format.block_bytes :], first + size

    def refusal(self, run: Array, form: Float, stop: int, first: int, shape: Shape) -> DataError:
        """Why a kernel stopped at `stop`. It is found by packing what follows, a unit at a time."""
        run, unit = run.reshape(-1), self.unit(shape)
        if run.size > unit:
            discarded = np.empty(unit // self.format.block_values * self.format.block_bytes, BYTE)
            try:
                for start in range(stop - stop % unit, run.size, unit):
                    self.pack(run[start : start + unit], form, discarded, first + start, shape)
            except DataError as error:
                return error
        values, limit = widened(run, form), self.encoder.magnitude_limit
        with np.errstate(all="ignore"):
            sizes = np.abs(values.astype(np.float32))
        offset = int(sizes.argmax() if (sizes < limit).all() else (sizes < limit).argmin())
        value = float(values[offset])
        place = index_text(first + offset, padded_shape(shape, self.format))
        if not math.isfinite(value):
            return DataError(f"cannot encode {name_of(value)} at {place}")
        if math.isfinite(limit):
            has_scale = "scale" in (self.format.dtype.names or ())
            fate = "overflows the fp16 scale" if has_scale else f"does not fit {self.format.name}"
            cause = f"a magnitude of {limit:,.9g} or more {fate}"
        else:
            too_large = "it or the importances are" if self.importance else "it is"
            cause = f"{too_large} so large that its {self.format.name} block's scale overflows"
        return DataError(f"cannot encode {value:.9g} at {place}: {cause}")


def require_method(method: object) -> None:
    if method not in (None, *get_args(Method)):
        raise DataError(f"method must be 'reference' or 'refined', not {method!r}")


@functools.cache
def packer_for(type: str, method: str | None = None, weighted: bool = False) -> Packer:
    """With no method, the type's first encoder that takes importances, or that does without."""
    require_method(method)
    format = format_named(type)
    encoders = encoders_of(format.name)
    if not encoders:
        known = ", ".join(ENCODED_FORMATS)
        raise DataError(f"q8codec decodes {format.name}, but it encodes only {known}")
    of_method = [encoder for encoder in encoders if method in (None, encoder.method)]
    if not of_method:
        raise DataError(f"{format.name} has no {method} method; leave the method out")
    for encoder in of_method:
        if bool(encoder.weights) == weighted:
            return Packer(format, encoder)
    which = f"the {method} method of {format.name}" if method else format.name
    if not weighted:
        raise DataError(
            f"{format.name} cannot be encoded without importances: give one for each column,"
            " or ones if all columns matter alike"
        )
    raise DataError(f"{which} cannot use importances" + "; leave the method out" * bool(method))

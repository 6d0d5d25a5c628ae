"""`check`: are these bytes a sound encoding of these values, and are they the reference's?"""

import math
from typing import Any

import numpy as np

from q8codec.codec.array_types import Packed, Values
from q8codec.codec.arrays import Array, Shape, as_packed, as_values, decoded_shape, form_of
from q8codec.codec.comparing import ErrorSums, FloatRun
from q8codec.codec.decoding import flat_bytes
from q8codec.codec.encoding import encode, flat_values
from q8codec.codec.importance import importance_for
from q8codec.codec.packer import Packer, packer_for
from q8codec.codec.runs import require_buffers
from q8codec.codec.threads import run_tasks, thread_count
from q8codec.formats.floats import Float
from q8codec.formats.q8_0.check import TOTALS, check_blocks
from q8codec.formats.q8_0.decode import q8_0
from q8codec.formats.q8_0.layout import BLOCK_BYTES, BLOCK_VALUES
from q8codec.jit.program import DONE
from q8codec.judging.evidence import copy_blocks
from q8codec.judging.report import CheckReport, as_exact
from q8codec.judging.tally import Blocks, Judgement, Tally

_ORDINARY_BLOCKS = 16  # kept beside those that differ, because they rule variants out
_CHECK_COST = 8  # for thread_count
_SMALL = 1 << 17  # values, for which cutting pieces would cost a good part of the time
_JUDGED_AT_ONCE = 1 << 19  # values, as in verify


def check_run(
    run: Array, form: Float, packed: Array, first: int, shape: Shape, *, sample: bool = False
) -> Judgement:
    """If blocks differ, the first is copied as evidence, and with `sample` many more."""
    record, start = np.empty(1, TOTALS), first // BLOCK_VALUES
    count = require_buffers(run, BLOCK_VALUES * form.size, record, 0)
    if packed.nbytes < count * BLOCK_BYTES or not packed.flags.c_contiguous:
        raise ValueError(f"the check needs {count} contiguous blocks")
    stop = check_blocks.variant(form=form)(run, packed, record, count)
    if stop != DONE:
        raise packer_for("Q8_0").refusal(run, form, stop, first, shape)
    fields: Any = record.item()
    signal, noise, error, worst, violations, violation, differing, listed = fields
    sums = ErrorSums(run.size, sum(signal.tolist()), sum(noise.tolist()), error)
    farthest = error if error < math.inf else math.inf, start + worst  # NaN counts as infinite
    if not differing:
        return Judgement(first, sums, farthest)
    # In order of need, as the tally may have room for only the first few.
    differences = listed[: differing if sample else 1].tolist()
    rows = [violation, worst] if violations else []
    rows += [*differences, *range(min(count, _ORDINARY_BLOCKS) if sample else 0)]
    evidence = copy_blocks(run, form, packed, list(dict.fromkeys(rows)), start)
    failing = Blocks(violations, start + violation) if violations else None
    unlike = Blocks(differing, start + differences[0])
    return Judgement(first, sums, farthest, unlike, failing, evidence)


def _check_in_pieces(
    packer: Packer, values: Array, packed: Array, threads: int | None
) -> CheckReport:
    format, tally = packer.format, Tally()
    shape = decoded_shape(packed.shape, values.shape, format)
    padding = packed.size // format.block_bytes * format.block_values - values.size
    cost = packer.encoder.cost  # only a search is worth every core
    workers = thread_count(threads, values.size * max(_CHECK_COST // cost, 1), cost)
    is_one_run = values.flags.c_contiguous and packed.flags.c_contiguous and not padding
    is_small = format is q8_0 and is_one_run and 0 < values.size <= _SMALL
    if is_small and (own_form := form_of(values.dtype)):
        tally.add(check_run(values, own_form, packed, 0, shape, sample=True))
        return tally.report(values.size)

    (flat, form), source, unit = flat_values(values, format), flat_bytes(packed), packer.unit(shape)
    step = flat.step(unit)
    if format is not q8_0:
        from q8codec.judging import block_errors, roundings  # Q8_0 needs neither

        tally = roundings.RoundingTally(format, shape)
        step = min(step, _JUDGED_AT_ONCE // unit * unit) or unit

    def check_piece(start: int) -> Judgement:
        begin, end = (n // format.block_values * format.block_bytes for n in (start, start + step))
        run, blocks = flat.read(start, start + step), source.read(begin, end)
        if format is q8_0:
            return check_run(run, form, blocks, start, shape, sample=tally.room > 0)
        return roundings.judge_run(
            block_errors.Run(packer, FloatRun(run, form), start, shape), blocks
        )

    run_tasks(check_piece, range(0, flat.size, step), workers, tally.add)
    return tally.report(values.size, padding)


def check(
    x: Values,
    data: Packed,
    *,
    type: str | None = None,
    importance: Values | None = None,
    threads: int | None = None,
) -> CheckReport:
    """Hold blocks against the values that they were made from, in one pass.

    In Q8_0, the bound that each value must meet is a little more than half its block's scale. A
    scale counts only up to twice the least that holds the block, so a coarse one cannot excuse its
    own error. In another type, the blocks must have the bytes that `encode` gives, or differ only
    as those of another build of llama.cpp would. spec/roundings.md states that rule.

    Args:
        x: The values, in any form that `encode` takes.
        data: Their blocks, in any form that `decode` takes. Rows may have been padded.
        type: Any type that `encode` writes. By default, the data's own, as for `decode`.
        importance: The importances that the blocks were made with, as for `encode`. Without them,
            such blocks fail, but for Q8_0's, which are `ok` and not `exact`.
        threads: The number of threads. By default, one for a small array, up to 8 for a large one,
            and every core where scales are searched. The report never depends on it.

    Returns:
        A report, which is true if the blocks are sound. Its `exact` says whether the bytes are
        llama.cpp's, and its `explain()` why they are not.

    Raises:
        DataError: The sizes disagree, or `x` has a value that `encode` refuses, or `encode` does
            not write the type. A damaged block is reported, not raised.

    Example:
        >>> x = np.linspace(-1, 1, 64)
        >>> report = q8codec.check(x, q8codec.encode(x, method="refined"))
        >>> report.ok, report.exact
        (True, False)
        >>> q8codec.check(x, q8codec.encode(x, type="Q4_0")).exact
        True
    """
    values, (packed, format) = as_values(x), as_packed(data, type)
    if format is not q8_0:
        packer = packer_for(format.name, weighted=importance is not None)
        if importance is not None:
            columns = importance_for(values.shape, importance, format.block_values)
            packer = packer._replace(importance=columns)
        return _check_in_pieces(packer, values, packed, threads)
    report = _check_in_pieces(packer_for("Q8_0"), values, packed, threads)
    if importance is None:
        return report
    ours = encode(values, pad=True, importance=importance, threads=threads)
    return as_exact(report) if np.array_equal(ours.ravel(), packed.ravel()) else report

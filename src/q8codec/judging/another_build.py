"""The rule where the importances are known: blocks differ from ours only as another build's would.

spec/roundings.md states it, with the measurements that it rests on.
"""

import math
from collections.abc import Iterator

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.judging.block_errors import Errors, Run
from q8codec.judging.nudging import COARSE, FINE, Excerpt

_VALUES_FOR_EACH_DIFFERENCE = 2048  # with more differences than that, they must be close calls
_SEVERAL, _MOST_SAMPLED = 4, 32  # blocks
_LEAST_CLOSE_CALLS = 1 / 3  # of those
_MOST_ERROR = 1.25  # of a block, as a multiple of ours
# A search sets up some ties itself, which no nudge breaks. The few blocks that this makes worse
# always come among many others that differ.
_STRAY_SHARE, _MOST_ERROR_OF_STRAYS = 1 / 16, 3
_NEGLIGIBLE = 2.0**-10  # an error, as a share of its block's length


def differ_too_often(run: Run, blocks: Array, theirs: Errors, ours: Errors) -> bool:
    """Whether many blocks differ, and not because our encoder's choices there were close calls."""
    if len(blocks) < max(_SEVERAL, run.source.values.size / _VALUES_FOR_EACH_DIFFERENCE):
        return False
    sample = np.unique(np.linspace(0, len(blocks) - 1, _MOST_SAMPLED).astype(np.intp))
    excerpt, noise = Excerpt(run, blocks[sample]), theirs.noise[sample]
    least = most = ours.noise[sample]
    is_perfect = noise <= theirs.signal[sample] * _NEGLIGIBLE**2

    def other_choices() -> Iterator[Errors]:
        yield excerpt.nudged(range(1), COARSE, fusing=True)  # no nudge, and mostly enough
        yield from (excerpt.nudged(range(n, n + 4), FINE) for n in range(1, 33, 4))
        yield excerpt.nudged(range(8), FINE, fusing=True)

    for errors in other_choices():
        least, most = np.minimum(least, errors.noise.min(0)), np.maximum(most, errors.noise.max(0))
        if np.mean(is_perfect | (least <= noise) & (noise <= most)) >= _LEAST_CLOSE_CALLS:
            return False
    return True


def _is_within(limit: float, theirs: Errors, ours: Errors) -> Array:
    """For each block. If `ours` has several rows, the worst of them counts. NaN is never within."""
    noise, worst = (np.atleast_2d(figure).max(0) for figure in (ours.noise, ours.worst))
    negligible = np.nan_to_num(np.sqrt(theirs.signal), posinf=0) * _NEGLIGIBLE
    return np.asarray(
        (theirs.noise <= limit * noise + negligible**2)
        & (theirs.worst <= limit * worst + negligible)
    )


def _may_be_ours(limit: float, theirs: Errors, excerpt: Excerpt) -> bool:
    """A long search for one block, since a large model has millions that must all pass."""
    return any(
        _is_within(limit, theirs, excerpt.nudged(range(n, n + 32), size, fusing=fusing)).all()
        for size, fusing in [(COARSE, False), (COARSE, True), (FINE, False), (FINE, True)]
        for n in range(0, 128, 32)
    )


def worse_than_ours(run: Run, blocks: Array, theirs: Errors, ours: Errors) -> Array:
    """The blocks with clearly more error than ours has, however the values are nudged.

    The search ends at the first that is, so any after it have had only a few nudges.
    """
    limit = _MOST_ERROR
    strays = math.ceil(len(blocks) * _STRAY_SHARE) if len(blocks) >= _SEVERAL else 0
    doubtful = np.flatnonzero(~_is_within(limit, theirs, ours))
    if doubtful.size > strays:
        nudged = Excerpt(run, blocks[doubtful]).nudged(range(1, 9), COARSE)
        doubtful = doubtful[~_is_within(limit, theirs.of(doubtful), nudged)]
    if 0 < doubtful.size <= strays:
        limit = _MOST_ERROR_OF_STRAYS
        doubtful = doubtful[~_is_within(limit, theirs.of(doubtful), ours.of(doubtful))]
    while (first := doubtful[:1]).size:
        if not _may_be_ours(limit, theirs.of(first), Excerpt(run, blocks[first])):
            break
        doubtful = doubtful[1:]
    return np.asarray(blocks[doubtful])

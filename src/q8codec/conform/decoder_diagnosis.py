"""Finds the misreadings that reproduce a decoder's output."""

from collections.abc import Iterator
from itertools import combinations, product
from typing import TypeAlias

import numpy as np

from q8codec.conform.cases import Rows
from q8codec.conform.misreadings import ZERO_SIGN, Edit, Misreading, decode_or_nan, decoder_mistakes
from q8codec.formats.format import BlockFormat
from q8codec.formats.q8_0.readable import Numbers
from q8codec.judging.diagnosis import Diagnosis
from q8codec.judging.mistakes import Mistake

Variant: TypeAlias = dict[Mistake, Misreading]

_MOST_MISTAKES = 3
_FIRST_BLOCKS = 8  # a wrong variant seldom gets past these


def _variants(format: BlockFormat) -> Iterator[Variant]:
    """Those with the fewest mistakes come first."""
    known = decoder_mistakes(format)
    for count in range(1, _MOST_MISTAKES + 1):
        for chosen in combinations(known, count):
            for misreadings in product(*(known[mistake] for mistake in chosen)):
                yield dict(zip(chosen, misreadings, strict=True))


def _decoded(format: BlockFormat, records: Numbers) -> Numbers:
    return decode_or_nan(format, records.view(np.uint8).reshape(len(records), -1))


def _edited(array: Numbers, edits: list[Edit | None]) -> Numbers:
    for edit in filter(None, edits):
        array = edit(array)
    return array


def _compare(
    format: BlockFormat, variant: Variant, packed: Rows, actual: Rows
) -> tuple[Numbers, Numbers]:
    """For each block, whether the variant gives these values, and whether it would refuse."""
    misreadings = variant.values()
    records = _edited(packed.view(format.dtype)[:, 0], [m.records for m in misreadings])
    values = _decoded(format, records)
    refused = np.isnan(values[:, 0])
    if any(code_edits := [m.codes for m in misreadings]):
        unscaled = records.copy()
        unscaled["scale"] = 1
        values = _edited(_decoded(format, unscaled), code_edits) * records["scale"][:, None]
    values = _edited(values, [m.values for m in misreadings] + [m.output for m in misreadings])
    same = values.view(np.uint32) == actual.view("<u4")
    if ZERO_SIGN in variant:
        same |= values == actual.view("<f4")
    return same.all(axis=1), refused


def _reproduces(
    format: BlockFormat, variant: Variant, packed: Rows, actual: Rows, wrong: Numbers
) -> bool:
    # A misread scale can be NaN. The spec refuses that, so any values will do for such a block.
    same, refused = _compare(format, variant, packed[wrong], actual[wrong])
    if refused.all() or not (same | refused).all():
        return False
    start = 0
    while start < len(packed):
        piece = slice(start, start := 4 * start + _FIRST_BLOCKS)
        same, refused = _compare(format, variant, packed[piece], actual[piece])
        if not (same | refused).all():
            return False
    return True


def diagnose_decoder(format: BlockFormat, packed: Rows, expected: Rows, actual: Rows) -> Diagnosis:
    """Name the mistakes of a decoder that made `actual` of `packed`, and not `expected`."""
    wrong = np.flatnonzero((actual != expected).any(axis=1))
    wrong = wrong[:: -(-len(wrong) // _FIRST_BLOCKS)]
    fits: list[tuple[Mistake, ...]] = []
    with np.errstate(all="ignore"):
        for variant in _variants(format):
            adds_to_a_fit = any(variant.keys() >= set(fit) for fit in fits)
            if not adds_to_a_fit and _reproduces(format, variant, packed, actual, wrong):
                fits.append(tuple(variant))
    return Diagnosis(len(packed), tuple(fits))

"""Names the mistake behind Q8_0 blocks that are not the reference's, and never guesses.

A combination of known mistakes is named only if it reproduces every block, and every other
combination that does so merely adds to it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from q8codec.codec.encoding import encode
from q8codec.errors import DataError
from q8codec.formats.q8_0 import readable
from q8codec.formats.q8_0.layout import BLOCK_BYTES, BLOCK_DTYPE, BLOCK_VALUES
from q8codec.judging.mistakes import Mistake
from q8codec.judging.variants import REFERENCE, Sample, Variant, variants_that_fit

REFINED = Mistake("the refined method", "the reference takes d = m / 127 and searches no scales")

_BLOCKS_AT_ONCE = 2048  # so that NumPy's temporaries stay in the cache
_MISSES_KEPT = 4  # of each refuted variant, for the next search
_FITS_SHOWN = 4


def _listed(names: list[str]) -> str:
    return " and ".join([", ".join(names[:-1]), names[-1]] if len(names) > 1 else names)


@dataclass(frozen=True)
class Diagnosis:
    """Which known mistakes reproduce some blocks. `str` says it in one line.

    Attributes:
        blocks: How many blocks were examined.
        fits: Each simplest combination of mistakes that reproduces them all. The only one is empty
            if the blocks are the reference's wherever C defines them.
    """

    blocks: int
    fits: tuple[tuple[Mistake, ...], ...]

    @property
    def mistakes(self) -> tuple[Mistake, ...]:
        """The combination that fits, or nothing if none does or several do."""
        return self.fits[0] if len(self.fits) == 1 else ()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(mistake.name for mistake in self.mistakes)

    def __str__(self) -> str:
        examined = "the block" if self.blocks == 1 else f"all {self.blocks:,} blocks examined"
        texts = [_listed([mistake.name for mistake in fit]) for fit in self.fits]
        if not self.fits:
            return f"no known variant reproduces {examined}"
        if self.fits == ((),):
            return f"the reference reproduces {examined}, but for bytes that C leaves undefined"
        if len(texts) == 1:
            return f"one known variant reproduces {examined}: {texts[0]}"
        if len(texts) > _FITS_SHOWN:
            texts[_FITS_SHOWN:] = [f"{len(texts) - _FITS_SHOWN} more"]
        return f"several variants reproduce {examined}, so none is named: {'; or '.join(texts)}"

    def __repr__(self) -> str:
        return f"<Diagnosis: {self}>"


def _simplest(variants: Iterable[Variant]) -> list[Variant]:
    """Leave out each variant that has all the mistakes of another."""
    kept: dict[frozenset[Mistake], Variant] = {}
    for variant in sorted(variants, key=lambda variant: len(variant.mistakes)):
        mistakes = frozenset(variant.mistakes)
        if not any(fewer <= mistakes for fewer in kept):
            kept[mistakes] = variant
    return list(kept.values())


def _pieces(blocks: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCKS_AT_ONCE) for start in range(0, blocks, _BLOCKS_AT_ONCE))


def _sample(values: ArrayLike, packed: NDArray[np.uint8]) -> Sample:
    x, data = np.asarray(values, np.float32), np.ascontiguousarray(packed)
    if x.size % BLOCK_VALUES or x.size // BLOCK_VALUES * BLOCK_BYTES != data.size:
        raise DataError(f"{data.size:,} bytes are not the Q8_0 blocks of {x.size:,} values")
    x = x.reshape(-1, BLOCK_VALUES)
    undefined = np.empty(len(x), bool)
    for piece in _pieces(len(x)):
        undefined[piece] = readable.has_undefined_codes(readable.work_through(x[piece]))
    return Sample(x, data.reshape(-1, BLOCK_BYTES), undefined)


def _first_misses(variant: Variant, sample: Sample) -> list[int]:
    for piece in _pieces(len(sample.values)):
        if (misses := variant.misses(sample.rows(piece))).size:
            spread = misses[:: -(-misses.size // _MISSES_KEPT)]
            return [piece.start + int(block) for block in spread]
    return []


def _fitting_variants(sample: Sample) -> list[Variant]:
    """Search on a few blocks, try what fits on all, and search again with those that it missed."""
    candidates, count = [REFERENCE], len(sample.values)
    # Odd blocks alone, such as tiny ones, would leave too many branches of the search open.
    ordinary = set(range(0, count, count // _MISSES_KEPT + 1))
    misses: dict[Variant, list[int]] = {}
    while True:
        misses |= {v: _first_misses(v, sample) for v in candidates if v not in misses}
        if not any(misses[variant] for variant in candidates):
            return candidates
        telling = sorted(ordinary.union(*misses.values()))
        # Those already tried come first, so that none is tried again in another form.
        fits = [*misses, *variants_that_fit(sample.rows(telling))]
        candidates = _simplest(variant for variant in fits if not misses.get(variant))


def _is_refined(sample: Sample) -> bool:
    # Its values are all within half a scale. Testing that first spares compiling its kernel.
    start = sample.rows(slice(_BLOCKS_AT_ONCE))
    with np.errstate(all="ignore"):
        decoded = readable.decode(start.packed.tobytes()).reshape(start.values.shape)
        reach = start.packed.view(BLOCK_DTYPE)["scale"].astype(np.float32) / 2
        if not (np.abs(start.values - decoded) <= reach).all():
            return False
    return np.array_equal(encode(sample.values, method="refined"), sample.packed)


def diagnose(values: ArrayLike, packed: NDArray[np.uint8]) -> Diagnosis:
    """Find the known mistakes that turn `values` into exactly these blocks.

    Args:
        values: Whole blocks of values. Those that were encoded rightly count too, for they rule
            mistakes out.
        packed: The Q8_0 bytes that some encoder made of them.

    Raises:
        DataError: If the sizes disagree, or a value cannot be encoded.
    """
    sample = _sample(values, packed)
    fits = [variant.mistakes for variant in _fitting_variants(sample)]
    if fits != [()] and _is_refined(sample):
        fits.append((REFINED,))
    return Diagnosis(len(sample.values), tuple(sorted(fits, key=lambda fit: (len(fit), fit))))


def describe_difference(values: ArrayLike, block: NDArray[np.uint8] | bytes) -> str:
    """How one block differs from the reference's block for the same 32 values, in one line."""
    work, stored = readable.work_through(values), np.frombuffer(bytes(block), BLOCK_DTYPE)[0]
    scale, codes = work.scale[0, 0], work.codes[0]
    findings = []
    if stored["scale"].tobytes() != scale.tobytes():
        findings.append(f"the scale is {stored['scale']:.6g}, the reference's {scale:.6g}")
    if unlike := np.count_nonzero(stored["codes"] != codes):
        i = np.abs(stored["codes"].astype(int) - codes).argmax()
        findings.append(
            f"{unlike} of {BLOCK_VALUES} codes {'differs' if unlike == 1 else 'differ'}:"
            f" x[{i}] = {work.x[0, i]:.9g} is {work.scaled[0, i]:.9g} steps"
            f" and has the code {stored['codes'][i]}, the reference's {codes[i]}"
        )
    return "; ".join(findings) or "the bytes are the reference's"

"""A variant is the readable encoder with some mistakes. This runs one, and finds those that fit.

There are millions of variants. The search walks the steps as a tree on a few blocks: choices that
give the same numbers share one branch, and a branch ends as soon as its scales are wrong or it has
all the mistakes of a variant that fits.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from q8codec.formats.q8_0.readable import STEPS, Numbers, Step, Work
from q8codec.judging.mistakes import ENCODER_MISTAKES, HARMLESS_CHANGES, LAYOUTS, Mistake


class Sample(NamedTuple):
    """Values and the blocks that were made of them, with a row for each block."""

    values: NDArray[np.float32]
    packed: NDArray[np.uint8]
    undefined: NDArray[np.bool_]  # any codes will do for these blocks

    def rows(self, which: slice | list[int]) -> "Sample":
        return Sample(self.values[which], self.packed[which], self.undefined[which])

    def unlike(self, layout: tuple[Mistake, ...], field: str, result: Numbers) -> Numbers:
        """For each block, whether its "scale" or "codes" differ from `result`."""
        stored = self.packed.view(LAYOUTS[layout])[field].reshape(result.shape)
        bits = f"u{result.itemsize}"
        unlike = (stored.astype(result.dtype).view(bits) != result.view(bits)).any(axis=1)
        return np.asarray(unlike & ~self.undefined if field == "codes" else unlike)


class Choice(NamedTuple):
    compute: Step
    mistake: Mistake | None = None


class Fork(NamedTuple):
    """A place where encoders part. The first choice is the spec's."""

    step: str
    choices: list[Choice]
    settles_field: bool = False  # the result is stored in the block as it is


def _forks_of(step: str) -> list[Fork]:
    """One fork among the step's replacements, then one for each mistake that amends it."""
    replacements = [Choice(STEPS[step])]
    replacements += [Choice(change.compute) for change in HARMLESS_CHANGES if change.step == step]
    forks = [Fork(step, replacements)]
    for mistake, changes in ENCODER_MISTAKES.items():
        here = [change for change in changes if change.step == step]
        replacements += [Choice(change.compute, mistake) for change in here if not change.amends]
        if amendments := [Choice(change.compute, mistake) for change in here if change.amends]:
            forks.append(Fork(step, [Choice(lambda work: getattr(work, step)), *amendments]))
    forks[-1] = forks[-1]._replace(settles_field=step in ("scale", "codes"))
    return forks


_FORKS = [fork for step in STEPS for fork in _forks_of(step)]
_SELF_CONTAINED = ("scaled", "rounded")  # after one of these, no step reads an earlier result


class Variant(NamedTuple):
    choices: tuple[Choice, ...]  # one at each fork
    layout: tuple[Mistake, ...]

    @property
    def mistakes(self) -> tuple[Mistake, ...]:
        made = [choice.mistake for choice in self.choices if choice.mistake]
        return tuple(dict.fromkeys([*made, *self.layout]))

    def misses(self, sample: Sample) -> NDArray[np.intp]:
        """The blocks that this variant does not reproduce."""
        work = Work(values=sample.values)
        with np.errstate(all="ignore"):
            for fork, choice in zip(_FORKS, self.choices, strict=True):
                setattr(work, fork.step, choice.compute(work))
        wrong_scale = sample.unlike(self.layout, "scale", work.scale)
        return np.flatnonzero(wrong_scale | sample.unlike(self.layout, "codes", work.codes))


REFERENCE = Variant(tuple(fork.choices[0] for fork in _FORKS), ())


def _branches(fork: Fork, work: Work) -> Iterator[tuple[Numbers, list[Choice]]]:
    """Each distinct result at a fork, with the simplest choices that give it."""
    branches: dict[object, tuple[Numbers, dict[Mistake | None, Choice]]] = {}
    for choice in fork.choices:
        result = choice.compute(work)
        _, alike = branches.setdefault((result.dtype, result.tobytes()), (result, {}))
        alike.setdefault(choice.mistake, choice)
    for result, alike in branches.values():
        yield result, [alike[None]] if None in alike else list(alike.values())


class _Path(NamedTuple):
    choices: tuple[Choice, ...]
    mistakes: frozenset[Mistake]

    def taking(self, choice: Choice) -> "_Path":
        made = self.mistakes | {choice.mistake} if choice.mistake else self.mistakes
        return _Path((*self.choices, choice), made)


class _Search:
    """Finds the variants of one layout. The spec's choices come first, so simple fits do too."""

    def __init__(self, sample: Sample, layout: tuple[Mistake, ...]) -> None:
        self.sample, self.layout = sample, layout
        self.found: dict[frozenset[Mistake], Variant] = {}
        self.dead_ends: set[tuple[int, bytes]] = set()

    def walk(self, work: Work, depth: int, paths: list[_Path]) -> bool:
        """Go on from `work`, which `paths` lead to. False if no choices from here can fit."""
        paths = [p for p in paths if not any(fit <= p.mistakes for fit in self.found)]
        if not paths or depth == len(_FORKS):
            self.found |= {mistakes: Variant(choices, self.layout) for choices, mistakes in paths}
            return True
        fork, can_fit = _FORKS[depth], False
        for result, choices in _branches(fork, work):
            if fork.settles_field and self.sample.unlike(self.layout, fork.step, result).any():
                continue
            place = depth, result.tobytes()
            if place in self.dead_ends:
                continue
            longer = [path.taking(choice) for path in paths for choice in choices]
            if self.walk(Work(**{**vars(work), fork.step: result}), depth + 1, longer):
                can_fit = True
            elif fork.step in _SELF_CONTAINED:
                self.dead_ends.add(place)
        return can_fit


def variants_that_fit(sample: Sample) -> Iterator[Variant]:
    """Variants that reproduce a small sample. Any other that does has the mistakes of one."""
    for layout in LAYOUTS:
        search = _Search(sample, layout)
        with np.errstate(all="ignore"):
            search.walk(Work(values=sample.values), 0, [_Path((), frozenset())])
        yield from search.found.values()

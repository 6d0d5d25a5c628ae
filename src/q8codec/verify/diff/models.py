"""`diff_models`: what differs between two models, and by how much."""

import math
import re
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from q8codec.codec.arrays import Array
from q8codec.codec.comparing import ErrorSums, compare_runs, same_bytes
from q8codec.errors import DataError, naming
from q8codec.files.gguf.schema import SPLIT_KEYS
from q8codec.files.source import Source
from q8codec.files.tensor import Piece, StoredTensor, swap_bytes
from q8codec.files.types import BF16, F16, F32
from q8codec.files.walk import Progress, Scratch, walk
from q8codec.llama_cpp.loaded import Loaded
from q8codec.storage.identify import Format
from q8codec.storage.locating import locate
from q8codec.storage.stores import PathLike
from q8codec.verify.balanced import balance_notes
from q8codec.verify.diff.report import DiffReport, KindTotal, TensorDiff
from q8codec.verify.diff.settings import changed_settings
from q8codec.verify.keys.differences import KeyChange, key_changes, keys_of
from q8codec.verify.keys.rules import sort_changes
from q8codec.verify.pairing import Pairing, pair_models
from q8codec.verify.sources import open_both
from q8codec.verify.structure.holes import trailing_notes
from q8codec.verify.tensors.check import TensorCheck, as_numbers, holds_numbers

_INDEX_IN_A_NAME = re.compile(r"(?<![^.])\d+(?![^.])")


def _exact_sums(a: Array, b: Array) -> ErrorSums:
    """For integers, float64, and floats that are not all finite.

    Where both have NaN or the same infinity, there is no error.
    """
    with np.errstate(all="ignore"):
        x, y = a.astype(np.float64), b.astype(np.float64)
        errors = np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, np.abs(x - y))
        if a.dtype.kind == b.dtype.kind == "i":
            # float64 would round away a small difference of large integers.
            apart = np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
            errors = apart.astype(np.float64)
        signal = np.square(x[np.isfinite(x)]).sum()
        return ErrorSums(x.size, float(signal), float(np.square(errors).sum()), float(errors.max()))


def _fits_float32(tensor: StoredTensor) -> bool:
    return tensor.type.dtype is None or tensor.type in (F32, F16, BF16)


class _Comparison(TensorCheck[ErrorSums | None]):
    """The error of `tensor` against `source`. Pieces with the same bytes are not decoded."""

    def __init__(self, tensor: StoredTensor, source: StoredTensor) -> None:
        super().__init__(tensor, source)
        self.sums, self.same_pieces = ErrorSums(), list[Piece]()
        self._has_same_type = tensor.type == source.type

    @property
    def differs(self) -> bool:
        return bool(self.failure or self.sums.count or not self._has_same_type)

    def examine(self, piece: Piece, scratch: Scratch) -> ErrorSums | None:
        a, b = self.source.read(piece, scratch.take), self.tensor.read(piece, scratch.take)
        if self._has_same_type and same_bytes(self._in_tensors_order(a), b):
            return None
        return self._errors(a, b, piece, scratch)

    def _in_tensors_order(self, data: Array) -> Array:
        if self.source.big_endian != self.tensor.big_endian:
            data = data.copy()
            swap_bytes(data, self.source.type)
        return data

    def _errors(self, a: Array, b: Array, piece: Piece, scratch: Scratch) -> ErrorSums:
        source, tensor = self.source, self.tensor
        if not (holds_numbers(source) and holds_numbers(tensor)):
            raise DataError(f"the bytes differ, and {tensor.type} cannot be decoded")
        if _fits_float32(source) and _fits_float32(tensor):
            with naming("in the first model"):
                old = source.encodable(a, piece.first, scratch.take)
            with naming("in the second model"):
                new = tensor.encodable(b, piece.first, scratch.take)
            sums = compare_runs(old, new)
            if math.isfinite(sums.noise):
                return sums
        return _exact_sums(as_numbers(source, a, piece), as_numbers(tensor, b, piece))

    def add(self, piece: Piece, finding: ErrorSums | None) -> None:
        if finding is None:
            self.same_pieces.append(piece)
        else:
            self.sums.add(finding)


class _Remainder(_Comparison):
    """The unchanged pieces of a tensor that changed elsewhere, which its SNR needs after all."""

    def __init__(self, comparison: _Comparison) -> None:
        super().__init__(comparison.tensor, comparison.source)
        self.sums, self._pieces = comparison.sums, comparison.same_pieces
        self.planned -= comparison.sums.count

    def pieces(self) -> Iterable[Piece]:
        return self._pieces

    def examine(self, piece: Piece, scratch: Scratch) -> ErrorSums:
        a, b = self.source.read(piece, scratch.take), self.tensor.read(piece, scratch.take)
        return self._errors(a, b, piece, scratch)


def _why_not_comparable(pairing: Pairing, name: str) -> str | None:
    a, b = pairing.expected.tensors[name], pairing.actual.tensors[name]
    if not pairing.shapes_agree(name):
        return "the shapes differ"
    if a.type == b.type and a.nbytes == b.nbytes:
        return None
    undecoded = [tensor.type for tensor in (a, b) if not holds_numbers(tensor)]
    return f"{undecoded[0]} cannot be decoded" if undecoded else None


def _measure(
    pairing: Pairing, threads: int | None, progress: Progress | None
) -> dict[str, ErrorSums | str]:
    """For each shared tensor that differs, its errors or why they are not known."""
    found: dict[str, ErrorSums | str] = {}
    comparisons = {}
    for name in pairing.shared:
        if reason := _why_not_comparable(pairing, name):
            found[name] = reason
        else:
            comparisons[name] = _Comparison(
                pairing.actual.tensors[name], pairing.expected.tensors[name]
            )
    walk(list(comparisons.values()), threads, progress)
    changed = {name: each for name, each in comparisons.items() if each.differs}
    rest = {n: _Remainder(c) for n, c in changed.items() if c.same_pieces and not c.failure}
    walk(list(rest.values()), threads, None)
    return found | {name: each.failure or each.sums for name, each in (changed | rest).items()}


def _worst_first(item: TensorDiff | KindTotal) -> float:
    return -math.inf if item.error is None else item.error.snr_db


def _changed_keys(pairing: Pairing) -> list[KeyChange]:
    """A Hugging Face model can be spelled as a GGUF in several ways, so there only harm counts."""
    a, b = keys_of(pairing.expected), keys_of(pairing.actual)
    changes = [change for change in key_changes(a.stored, b.stored) if change.key not in SPLIT_KEYS]
    if not (pairing.expected.is_converted or pairing.actual.is_converted):
        return changes
    both = Loaded(a.stored, pairing.expected.tensors), Loaded(b.stored, pairing.actual.tensors)
    source, gguf = both if pairing.expected.is_converted else both[::-1]
    _, harmless = sort_changes(key_changes(source.keys.stored, gguf.keys.stored), source, gguf)
    excused = {change.key for change in harmless}
    return [change for change in changes if change.key not in excused]


def _report(
    pairing: Pairing,
    measured: dict[str, ErrorSums | str],
    settings: list[KeyChange],
    notes: list[str],
) -> DiffReport:
    tensors, by_kind, total = [], dict[str, list[ErrorSums]](), ErrorSums()
    for name, sums in measured.items():
        a, b = pairing.expected.tensors[name], pairing.actual.tensors[name]
        types, shapes = (a.type.name, b.type.name), (a.shape, b.shape)
        if isinstance(sums, str):
            tensors.append(TensorDiff(name, types, shapes, None, sums))
        else:
            tensors.append(TensorDiff(name, types, shapes, sums.figures(), None))
            by_kind.setdefault(_INDEX_IN_A_NAME.sub("*", name), []).append(sums)
    kinds = []
    for kind, parts in by_kind.items():
        together = ErrorSums()
        for part in parts:
            together.add(part)
        total.add(together)
        kinds.append(KindTotal(kind, len(parts), together.count, together.figures()))
    changes, refusal = _changed_keys(pairing) + settings, pairing.tokenizer_refusal
    if refusal:
        notes = [f"the tokenizer could not be compared: {refusal}", *notes]
    return DiffReport(
        same=not (changes or refusal or tensors or pairing.removed or pairing.added),
        metadata=changes,
        only_in_a=pairing.removed,
        only_in_b=pairing.added,
        identical=[name for name in pairing.shared if name not in measured],
        tensors=sorted(tensors, key=_worst_first),
        kinds=sorted(kinds, key=_worst_first),
        total=total.figures() if kinds else None,
        notes=pairing.notes + notes,
    )


def _paired(a: Source, b: Source) -> Pairing:
    """Either may be the Hugging Face model."""
    if a.format != Format.GGUF or b.format != Format.SAFETENSORS:
        return pair_models(a, b)
    backwards = pair_models(b, a)
    return replace(backwards, expected=backwards.actual, actual=backwards.expected)


def diff_models(
    a: PathLike,
    b: PathLike,
    *,
    base: PathLike | None = None,
    remote: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> DiffReport:
    """Compare two models' metadata and tensors, and measure the error of `b` against `a`.

    The order of keys and tensors, the byte order and the division into shards do not count. A
    Hugging Face model beside a GGUF made from it is compared under the GGUF's names. Of two
    folders, the config, the tokenizer and the chat template are compared too.

    Args:
        a: The original: a GGUF, safetensors, npz or npy file, a folder or an `hf://` address.
        b: The model to hold against it, in any of the same forms.
        base: The model that a LoRA adapter, which is compared merged, was trained on, in place of
            the one that it names.
        remote: Read weights on Hugging Face by ranges, and leave none in the cache.
        threads: The number of threads. By default, up to 8.
        progress: Called as `progress(done, total)` with counts of `b`'s bytes.

    Returns:
        The differences, with the worst tensor first. Its `same` is true if there is none.

    Raises:
        FileError: A model cannot be found or read, is damaged, or changed meanwhile.
        DataError: A Hugging Face model cannot be given the GGUF's names, or a checkpoint is
            quantized in a scheme that q8codec does not read, or an argument cannot be used.

    Example:
        >>> a, b = "fixtures/models/tiny-f16.gguf", "fixtures/models/tiny-q8.gguf"
        >>> report = q8codec.diff_models(a, b)
        >>> report.same, len(report.tensors), round(report.total.snr_db)
        (False, 14, 45)
    """
    with ExitStack() as stack:
        first, second = locate(a, remote=remote), locate(b, remote=remote)
        old, new = open_both(first, second, base, stack)
        are_folders = not (first.name or second.name) and old.format == new.format != Format.GGUF
        settings = changed_settings(old.folder, new.folder) if are_folders else []
        pairing = _paired(old, new)
        measured = _measure(pairing, threads, progress)
        old.inputs.require_unchanged()
        new.inputs.require_unchanged()
        notes = balance_notes(old, new) if measured else []
        notes += trailing_notes(old.headers + new.headers)
        return _report(pairing, measured, settings, notes)

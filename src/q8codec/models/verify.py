"""`verify_model`: a GGUF model's structure and values and, given its source, its errors."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from q8codec.codec.arrays import Array, Shape
from q8codec.codec.checking import CheckReport, Tally, Totals, check_run
from q8codec.codec.decoding import decode
from q8codec.codec.runs import index_text, widened
from q8codec.codec.threads import run_tasks
from q8codec.errors import DamagedFileError, DataError, naming
from q8codec.files.model import StoredModel
from q8codec.files.sources import open_model
from q8codec.files.tensor import Piece, StoredTensor
from q8codec.files.types import BF16, C64, F16, F32, Q8_0
from q8codec.models.explain import explain_block
from q8codec.models.ggml_rules import file_objections
from q8codec.models.plan import Buffers, PlannedTensor
from q8codec.models.streamer import Progress, counting, workers_for
from q8codec.storage.identify import Format
from q8codec.storage.stores import PathLike

Status: TypeAlias = Literal["exact", "within bound", "equal", "finite", "unchecked", "failed"]


@dataclass(frozen=True)
class TensorReport:
    name: str
    type: str
    shape: Shape
    status: Status
    detail: str | None = None  # what failed, or the first block unlike the reference's
    check: CheckReport | None = None  # of a Q8_0 tensor against its source


@dataclass(frozen=True)
class VerifyReport:
    """True when `ok`. Bytes unlike the reference's, or a file that ggml refuses, are no failure."""

    ok: bool
    failures: list[str]
    exact: bool | None = None  # every block has the reference's bytes; None if that is not known
    ggml_loads: bool = False
    ggml_objections: list[str] = field(default_factory=list)
    tensors: list[TensorReport] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.ok


def _comparable(tensor: StoredTensor, source: StoredTensor) -> bool:
    if tensor.type == source.type:
        return bool(tensor.type.block_bytes) or tensor.nbytes == source.nbytes
    return all(
        kind == Q8_0 or (kind.dtype is not None and kind != C64)
        for kind in (tensor.type, source.type)
    )


def _numbers(tensor: StoredTensor, data: Array) -> Array:
    run = tensor.items(data)
    return decode(run) if tensor.type == Q8_0 else widened(run, tensor.form) if tensor.form else run


def _first_unlike(
    tensor: StoredTensor, data: Array, source: StoredTensor, piece: Piece, buffers: Buffers
) -> str | None:
    """Where a tensor that was not packed differs from its source, converted to its type."""
    kind = tensor.type
    if kind == source.type or (kind in (F32, F16, BF16) and (source.form or source.type == Q8_0)):
        unlike = data != PlannedTensor(tensor.name, kind, source).produce(
            piece, buffers, tensor.big_endian
        )
        offset = int(unlike.argmax()) // (kind.block_bytes or 1) * kind.block_values
    else:
        unlike = _numbers(tensor, data) != _numbers(source, source.read(piece, buffers.first))
        offset = int(unlike.argmax())
    if not unlike.any():
        return None
    position = piece.first + offset
    return index_text(position, tensor.shape) if kind.block_bytes else f"byte {position}"


class _Examination:
    """One tensor's checks. `examine` runs on any thread; `record` gets its results in order."""

    def __init__(
        self, tensor: StoredTensor, source: StoredTensor | None, failure: str | None = None
    ) -> None:
        self.tensor, self.failure, self._has_source = tensor, failure, source is not None
        self.source = source if source and not failure and _comparable(tensor, source) else None
        packed = self.source and tensor.type == Q8_0 != self.source.type
        self.tally = Tally() if packed else None

    @property
    def has_work(self) -> bool:
        return bool(self.source or self.tensor.form or self.tensor.type == Q8_0)

    def examine(self, piece: Piece, buffers: Buffers) -> Totals | DataError | None:
        tensor, source = self.tensor, self.source
        data = tensor.read(piece, buffers.third)
        try:
            if source and self.tally:
                with naming("in the source"):
                    run, form = source.encodable(source.read(piece, buffers.first))
                    part = check_run(run, form, tensor.items(data), piece.first, tensor.shape)
                if not np.isfinite(part.max_error):
                    tensor.require_finite(data, piece.first)
                return part
            tensor.require_finite(data, piece.first)
            if source and (place := _first_unlike(tensor, data, source, piece, buffers)):
                raise DataError(f"differs from the source at {place}")
        except DataError as error:
            return error
        return None

    def record(self, result: Totals | DataError | None) -> None:
        if isinstance(result, DataError):
            self.failure = self.failure or str(result)
        elif result and self.tally:
            self.tally.add(result)

    def _verdict(self, check: CheckReport | None) -> tuple[Status, str | None]:
        tensor, source = self.tensor, self.source
        if self.failure:
            return "failed", self.failure
        if not source:
            if self._has_source or not (self.has_work or tensor.type.dtype is not None):
                return "unchecked", f"{tensor.type} cannot be decoded, or its source cannot"
            return "finite", None
        if check is None:
            return "equal", None
        if check.first_violation is not None:
            first = explain_block(tensor, source, check.first_violation)
            return "failed", f"{check.violations:,} values are beyond the bound, first in {first}"
        if check.first_difference is not None:
            return "within bound", explain_block(tensor, source, check.first_difference)
        return "exact", None

    def report(self) -> TensorReport:
        tensor = self.tensor
        check = self.tally.report(tensor.size) if self.tally and not self.failure else None
        return TensorReport(tensor.name, tensor.type, tensor.shape, *self._verdict(check), check)


def _examination(
    tensor: StoredTensor, model: StoredModel, origin: StoredModel | None
) -> _Examination:
    if origin is None:
        return _Examination(tensor, None)
    source = origin.tensors.get(tensor.name)
    if source is None:
        return _Examination(tensor, None, "the source has no tensor of this name")
    # llama-quantize drops dimensions of 1, and ComfyUI's converter reshapes and says so.
    alike = [n for n in tensor.shape if n != 1] == [n for n in source.shape if n != 1]
    reshaped = f"comfy.gguf.orig_shape.{tensor.name}" in model.metadata
    if alike or (reshaped and tensor.size == source.size):
        return _Examination(tensor, source)
    return _Examination(tensor, source, f"the shape is {tensor.shape}, the source's {source.shape}")


def _examine(
    model: StoredModel, origin: StoredModel | None, threads: int | None, progress: Progress | None
) -> list[TensorReport]:
    examinations = [_examination(tensor, model, origin) for tensor in model.tensors.values()]
    busy = [examination for examination in examinations if examination.has_work]
    buffers, advance = Buffers(), counting(sum(e.tensor.nbytes for e in busy), progress)

    def tasks() -> Iterator[tuple[_Examination, Piece]]:
        return ((e, piece) for e in busy for piece in e.tensor.pieces())

    def work(
        task: tuple[_Examination, Piece],
    ) -> tuple[_Examination, Piece, Totals | DataError | None]:
        return *task, task[0].examine(task[1], buffers)

    def collect(done: tuple[_Examination, Piece, Totals | DataError | None]) -> None:
        examination, piece, result = done
        examination.record(result)
        advance(examination.tensor.type.bytes_in(piece.size))

    run_tasks(work, tasks(), workers_for([e.source or e.tensor for e in busy], threads), collect)
    return [examination.report() for examination in examinations]


def verify_model(
    path: PathLike,
    source: PathLike | None = None,
    *,
    threads: int | None = None,
    progress: Progress | None = None,
) -> VerifyReport:
    """Check a GGUF model. Damage to it is reported; what stops the check itself is raised.

    With `source`, the model that it was quantized from, every value is held against the error
    bound and every block against the bytes of llama.cpp's reference.
    """
    with ExitStack() as stack:
        try:
            model = stack.enter_context(open_model(path, Format.GGUF, allow_faults=True))
        except DamagedFileError as error:
            return VerifyReport(ok=False, failures=[str(error)])
        if model.faults:
            return VerifyReport(ok=False, failures=model.faults)
        origin = None if source is None else stack.enter_context(open_model(source))
        if origin and origin.tensors and not origin.tensors.keys() & model.tensors.keys():
            raise DataError(
                f"{path} and {source} share no tensor name; if a converter renamed them,"
                " give its unquantized GGUF as the source"
            )
        reports = _examine(model, origin, threads, progress)
        objections = [reason for header in model.headers for reason in file_objections(header)]

    failures = [f"tensor {r.name!r}: {r.detail}" for r in reports if r.status == "failed"]
    absent = [name for name in origin.tensors if name not in model.tensors] if origin else []
    failures += [f"tensor {name!r} of the source is missing" for name in absent]
    checks = [report.check for report in reports if report.check is not None]
    known = checks and not any(r.type == Q8_0 and r.status == "unchecked" for r in reports)
    exact = not failures and all(check.exact for check in checks) if known else None
    return VerifyReport(not failures, failures, exact, not objections, objections, reports)

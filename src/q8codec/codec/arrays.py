"""The one place that turns what callers pass into NumPy arrays, without copying them."""

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from q8codec.codec.labels import UNLABELLED, label_of
from q8codec.errors import DataError, Q8Error
from q8codec.formats.floats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Float
from q8codec.formats.format import BlockFormat
from q8codec.formats.q8_0.decode import q8_0
from q8codec.formats.registry import FORMAT_IDS, format_named

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

# Zeros aside: NumPy refuses even an empty array whose other sizes overflow.
MOST_VALUES = 1 << 56
_NUMPY_RANK = 32

BYTE = np.dtype(np.uint8)
# How NumPy holds bfloat16 without ml_dtypes, and what np.save makes of it.
OPAQUE_BFLOAT16 = np.dtype("V2")

_FORMS: dict[np.dtype[Any], Float] = {
    np.dtype(form.name).newbyteorder(order): form._replace(swapped=order == ">")
    for form in (FLOAT16, FLOAT32, FLOAT64)
    for order in ("<", ">")
} | {OPAQUE_BFLOAT16: BFLOAT16}
_STORAGE = {form: dtype for dtype, form in _FORMS.items()}
_OUTPUT_FORMS = {
    name: form
    for form, short in ((FLOAT32, "f32"), (FLOAT16, "f16"), (BFLOAT16, "bf16"))
    for name in (form.name, short)
}
_HINTS = {
    "uint8": "; if these are packed blocks, decode(x) gives their values",
    "uint16": "; if these are bfloat16 bits, pass x.view(ml_dtypes.bfloat16)",
}
_VALUES_FOR_BYTES = (
    "encode(values) makes them. For some rows of a Tensor, pass tensor.raw[rows],"
    " since tensor[rows] decodes them"
)


def _from_torch(tensor: Any, role: str) -> Array:
    torch = sys.modules["torch"]
    if tensor.device.type != "cpu":
        raise DataError(f"{role} is on the {tensor.device} device; pass {role}.cpu()")
    try:
        tensor = tensor.detach().resolve_neg()
        if tensor.dtype == torch.bfloat16:
            return np.asarray(tensor.view(torch.int16).numpy()).view(OPAQUE_BFLOAT16)
        return np.asarray(tensor.numpy())
    except (TypeError, RuntimeError) as error:
        raise DataError(f"{role} is a tensor that NumPy cannot view: {error}") from None


def _is_torch(x: object) -> bool:
    torch = sys.modules.get("torch")  # not imported here: whoever made a tensor already has
    return torch is not None and isinstance(x, torch.Tensor)


def _from_dlpack(x: Any, role: str) -> Array:
    try:
        return np.from_dlpack(x)
    except (BufferError, TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{role} is a DLPack array that NumPy cannot view: {error}") from None


def as_array(x: Any, role: str) -> Array:
    if _is_torch(x):
        return _from_torch(x, role)
    if hasattr(x, "__dlpack__") and not hasattr(x, "__array__"):
        return _from_dlpack(x, role)
    masked = sys.modules.get("numpy.ma")
    if masked and masked.is_masked(x):
        raise DataError(f"{role} has masked values, which cannot be stored; pass {role}.filled(0)")
    try:
        return np.asarray(x)
    except Q8Error:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{role} is not an array of numbers: {error}") from None


def _view_of(memory: Any, role: str) -> Array:
    """An array, a tensor or a buffer: nothing that NumPy would have to copy."""
    if isinstance(memory, np.ndarray) or _is_torch(memory):
        return as_array(memory, role)
    if hasattr(memory, "__dlpack__"):
        return _from_dlpack(memory, role)
    try:
        return as_array(memoryview(memory), role)
    except (TypeError, ValueError):
        kind = type(memory).__name__
        raise DataError(f"{role} must be an array, bytes or another buffer, not {kind}") from None


def _claim_for_writing(tensor: Any) -> None:
    """Kernels write behind PyTorch's back, so do what its own in-place operations do."""
    torch = sys.modules["torch"]
    if tensor.is_neg():
        raise DataError("out is a view that negates its memory; pass out.resolve_neg()")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise DataError("out requires a gradient; fill it inside torch.no_grad()")
    if not tensor.is_inference():
        # A backward pass that saved the old values then fails, and does not use the new ones.
        torch.autograd.graph.increment_version(tensor)


def form_of(dtype: np.dtype[Any]) -> Float | None:
    """The format in which a kernel can load this dtype, if there is one."""
    form = _FORMS.get(dtype)
    if form is None and dtype.type.__name__ == BFLOAT16.name:
        return BFLOAT16._replace(swapped=not dtype.isnative)
    return form


def _how_to_decode(label: str, role: str) -> str:
    call = f"decode({role})" if label in FORMAT_IDS else "the Tensor's own decode()"
    return f"{call} gives the values"


def require_encodable(dtype: np.dtype[Any]) -> None:
    if form_of(dtype) is None and not (dtype.kind == "i" or dtype.type is np.longdouble):
        if label := label_of(dtype):
            raise DataError(f"x must be values, but is {label} bytes; {_how_to_decode(label, 'x')}")
        hint = _HINTS.get(dtype.name, "")
        raise DataError(f"cannot encode {dtype} values, only floats and signed integers{hint}")


def as_values(x: Any) -> Array:
    values = x if type(x) is np.ndarray else as_array(x, "x")
    if values.dtype not in _FORMS:
        require_encodable(values.dtype)
    return values


def is_open_tensor(data: object) -> bool:
    """Whether this is a `Tensor` of an open model, which this layer cannot import."""
    return hasattr(data.__class__, "raw") and hasattr(data, "decode")


def as_packed(data: Any, type: str | None = None) -> tuple[Array, BlockFormat]:
    """Blocks as plain bytes, and their format: `type`, or else the data's own, or else Q8_0."""
    is_tensor = False
    if data.__class__ is not np.ndarray:
        is_tensor = is_open_tensor(data)
        data = data.raw if is_tensor else _view_of(data, "data")
    if data.dtype == BYTE and data.ndim and not is_tensor:
        return data, format_named(str(type)) if type else q8_0
    label = label_of(data.dtype) or (UNLABELLED if is_tensor else None)
    format = format_named(str(type or (label if label in FORMAT_IDS else UNLABELLED)))
    if label and label != format.name:
        raise DataError(f"data is {label}, not {format.name}; {_how_to_decode(label, 'data')}")
    # Wide signed integers are what a list of bytes becomes: one byte in each, not eight.
    if not (label or data.dtype.kind in "uS" or data.dtype in (format.dtype, np.int8)):
        hint = "astype(np.uint8) makes bytes" if data.dtype.kind == "i" else _VALUES_FOR_BYTES
        raise DataError(f"data must be packed bytes, not {data.dtype}; {hint}")
    return plain_bytes(data), format


def as_bytes(data: Any, format: BlockFormat = q8_0) -> Array:
    return as_packed(data, format.name)[0]


def plain_bytes(packed: Array) -> Array:
    packed = np.atleast_1d(packed)
    if packed.itemsize > 1 and packed.strides[-1] != packed.itemsize:
        packed = np.ascontiguousarray(packed)
    return packed.view(BYTE)


def output_form(dtype: Any) -> Float:
    """The format that `dtype=` asks for: a NumPy or PyTorch dtype, or a name."""
    if dtype is np.float32:
        return FLOAT32
    name = dtype if isinstance(dtype, str) else ""
    if type(dtype).__module__ == "torch":
        name = str(dtype).removeprefix("torch.")
    try:
        form = _OUTPUT_FORMS.get(name) or form_of(np.dtype(dtype))
    except (TypeError, ValueError):
        form = None
    if form not in (FLOAT32, FLOAT16, BFLOAT16):
        raise DataError(f"dtype must be float32, float16 or bfloat16, not {dtype!r}")
    return form


def storage_dtype(form: Float) -> np.dtype[Any]:
    return _STORAGE[form]


def public_dtype(form: Float) -> np.dtype[Any]:
    """The dtype of a new array for a caller, who will want to compute with it."""
    if form != BFLOAT16:
        return storage_dtype(form)
    try:
        import ml_dtypes
    except ImportError:
        raise DataError("NumPy needs ml_dtypes for bfloat16: pip install ml_dtypes") from None
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def form_for(out: Any) -> Float:
    """The format to decode to when only `out=` says which."""
    form = form_of((out if type(out) is np.ndarray else _view_of(out, "out")).dtype)
    return form if form in (FLOAT16, BFLOAT16) else FLOAT32


def as_output(
    out: Any, form: Float | None, size: int, source: Array, labelled: np.dtype[Any] = BYTE
) -> Array:
    """`out=` as an array that a kernel may fill with `size` items of `form`, or bytes."""
    target = out if type(out) is np.ndarray else _view_of(out, "out")
    if form_of(target.dtype) != form if form else target.dtype not in (BYTE, labelled):
        raise DataError(f"out is {target.dtype}, but must be {form.name if form else BYTE}")
    if target.size != size:
        raise DataError(f"out has {target.size:,} items, but the result has {size:,}")
    flags = target.flags
    if not flags.c_contiguous:
        raise DataError(f"out must be C-contiguous, but has strides {target.strides}")
    if not flags.writeable:
        raise DataError("out is read-only")
    owners = flags.owndata and source.flags.owndata and source is not target
    if not owners and np.may_share_memory(target, source):
        raise DataError("out overlaps the input")
    if target is not out and _is_torch(out):
        _claim_for_writing(out)
    return target


def blocks_in_row(width: int, format: BlockFormat = q8_0) -> int:
    return -(-width // format.block_values)


def packed_shape(shape: Shape, format: BlockFormat = q8_0, *, pad: bool) -> Shape:
    values = format.block_values
    if not shape:
        raise DataError(f"cannot encode a single number: a block holds {values} values")
    if shape[-1] % values and not pad:
        raise DataError(
            f"shape {shape} has rows of {shape[-1]} values, not a multiple of {values};"
            " pad=True (on the command line, --pad) fills each row with zeros"
        )
    return (*shape[:-1], blocks_in_row(shape[-1], format) * format.block_bytes)


def _whole_blocks(size: int, what: str, format: BlockFormat) -> int:
    count, extra = divmod(size, format.block_bytes)
    if extra:
        raise DataError(
            f"{what} {size:,} bytes, not a multiple of a block's {format.block_bytes}:"
            f" {extra} are left over after {count:,} blocks"
        )
    return count


def decoded_shape(
    stored: Shape, asked: int | Sequence[int] | None = None, format: BlockFormat = q8_0
) -> Shape:
    """The shape of the values in bytes of shape `stored`. One dimension asked for may be -1."""
    if asked is None:
        what = "a row of the data is" if len(stored) > 1 else "the data is"
        return (*stored[:-1], _whole_blocks(stored[-1], what, format) * format.block_values)
    try:
        shape = [operator.index(n) for n in (asked if np.iterable(asked) else [asked])]
    except TypeError:
        shape = []
    if not shape or min(shape) < -1 or shape.count(-1) > 1:
        raise DataError(f"shape must be one or more sizes, of which one may be -1, not {asked}")
    if len(shape) > _NUMPY_RANK or math.prod(filter(None, shape)) > MOST_VALUES:
        raise DataError(f"shape {asked} is more than NumPy can hold")
    count = _whole_blocks(math.prod(stored), "the data is", format)
    if -1 in shape:
        free = shape.index(-1)
        shape[free] = 1
        known = math.prod(shape[:-1]) * blocks_in_row(shape[-1], format)
        shape[free] = (
            count // max(known, 1) * (format.block_values if free == len(shape) - 1 else 1)
        )
    needed = math.prod(shape[:-1]) * blocks_in_row(shape[-1], format)
    if needed != count:
        raise DataError(
            f"shape {asked} needs {needed * format.block_bytes:,} bytes,"
            f" but the data is {count * format.block_bytes:,}"
        )
    return tuple(shape)

"""The kernels' arithmetic, compiled for each CPU that this one can stand in for."""

import ctypes
import itertools
import mmap
import os
import pkgutil
from importlib import import_module

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from q8codec import DataError, blocks, check, decode, encode, error_bound, matmul
from q8codec.codec import low_rank, runs
from q8codec.codec.comparing import FloatRun, compare_runs
from q8codec.codec.importance import Importance
from q8codec.codec.packer import packer_for
from q8codec.codec.scaling import scale_run
from q8codec.conform.cases import importance_of, reference_packer
from q8codec.formats.floats import BFLOAT16, FLOAT16, FLOAT32
from q8codec.formats.q8_0 import readable
from q8codec.formats.q8_0.decode import q8_0
from q8codec.formats.q8_0.refine import block_weights
from q8codec.formats.registry import encoders_of, format_named
from q8codec.jit import kernel as jit
from q8codec.jit.program import DONE
from q8codec.jit.target import Target, host
from q8codec.judging.block_errors import measure, scales_of
from q8codec.judging.selftest import Goldens
from support import block_bytes, normal
from type_goldens import golden_blocks

BF16 = ml_dtypes.bfloat16
EVERY_SCALE = np.arange(0x7C00, dtype="u2").view("f2").astype("f4")


def kernels_in(package):
    found = pkgutil.walk_packages(import_module(package).__path__, f"{package}.")
    values = [value for module in found for value in vars(import_module(module.name)).values()]
    return {value for value in values if isinstance(value, jit.Kernel)}


class ShapedAsAvx512(Target):
    """Kernels take the steps that they take for AVX-512, and LLVM splits their vectors."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # so that it gets kernels of its own

    def has(self, feature):
        return feature == "avx512f" or super().has(feature)


KERNELS = kernels_in("q8codec.formats") | kernels_in("q8codec.codec")
TARGETS = {"host": host()}
if host().is_x86:
    TARGETS["baseline"] = host()._replace(cpu="x86-64", features="")
if host().has("avx2"):
    TARGETS["avx2"] = host()._replace(cpu="x86-64", features="+avx2,+f16c,+fma")
    if not host().has("avx512f"):
        TARGETS["avx512-shapes"] = ShapedAsAvx512(*host())


# Each target compiles every kernel again.
EACH_TARGET = [pytest.param(name, marks=[pytest.mark.slow] * (name != "host")) for name in TARGETS]


@pytest.fixture(scope="module", params=EACH_TARGET, autouse=True)
def target(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "host", lambda: TARGETS[request.param])
        for kernel in KERNELS:
            kernel.forget()
        yield
    for kernel in KERNELS:
        kernel.forget()


@st.composite
def values(draw):
    """Blocks of any encodable floats, or of floats that share a magnitude."""
    shape = draw(st.integers(1, 20)), 32
    if draw(st.booleans()):
        return draw(arrays("f4", shape, elements=st.floats(-8_321_039.5, 8_321_039.5, width=32)))
    return np.ldexp(normal(*shape, seed=draw(st.integers(0, 1000))), draw(st.integers(-150, 19)))


def every_finite(dtype):
    patterns = np.arange(1 << 16, dtype="u2").view(dtype)
    with np.errstate(invalid="ignore"):
        return patterns[np.isfinite(patterns.astype("f4"))]


def by_the_formula(x):
    """spec/q8_0.md in NumPy, for inputs too many for the readable codec."""
    with np.errstate(all="ignore"):
        step = np.abs(x).max(axis=1, keepdims=True) / np.float32(127)
        scaled = (x * np.nan_to_num(np.float32(1) / step, posinf=0)).astype(float)
    return block_bytes(step.astype("f2").view("u2"), np.trunc(scaled + np.copysign(0.5, scaled)))


def test_the_goldens():
    assert all(passed for case in Goldens().run() for passed in case.passed.values())


@pytest.mark.parametrize(
    "name", [name for name in Goldens().manifest["encoders"] if encoders_of(name)[0].compile_fused]
)
def test_fusing_changes_an_encoders_error_by_little(name):
    x, unfused = normal(70, 256), reference_packer(name)
    packed = encode(x, type=name, importance=importance_of(name))
    fused = np.zeros_like(packed)
    encoder = unfused.encoder._replace(compile=unfused.encoder.compile_fused)
    unfused._replace(encoder=encoder).pack(x, FLOAT32, fused, 0, x.shape)
    errors = [np.linalg.norm(decode(found, type=name) - x) for found in (fused, packed)]
    assert errors[0] == pytest.approx(errors[1], rel=0.03)


@given(values())
def test_the_kernels_equal_the_readable_codec(x):
    packed = encode(x)
    assert packed.tobytes() == readable.encode(x)
    assert decode(packed).tobytes() == readable.decode(packed.tobytes()).tobytes()


@given(values())
def test_the_bound_holds_and_codes_stay_within_127(x):
    packed = encode(x)
    assert (np.abs(decode(packed).astype(float) - x) <= error_bound(packed)).all()
    assert blocks(packed)["codes"].min() >= -127
    report = check(x, packed)
    assert (report.ok, report.exact) == (True, True)


@given(values())
def test_the_refined_methods_guarantees(x):
    packed, reference = encode(x, method="refined"), encode(x)
    scales = blocks(packed)["scale"].astype(float)
    errors = decode(packed).astype(float) - x
    assert (np.abs(errors) <= scales / 2).all()
    assert not np.signbit(scales).any()
    assert blocks(packed)["codes"].min() >= -127
    ours, theirs = ((e**2).sum(axis=1) for e in (errors, decode(reference).astype(float) - x))
    assert (ours <= theirs)[blocks(reference)["scale"][:, 0] >= 2.0**-14].all()


def least_scales(x):
    return np.searchsorted(EVERY_SCALE * 127.5, np.abs(x).max(axis=1, keepdims=True), side="right")


def best_of(x, others, weights):
    """The blocks that the spec's search gives, from the reference's scale and these others."""
    reference = (np.abs(x).max(axis=1, keepdims=True) / np.float32(127)).astype("f2").view("u2")
    candidates = np.hstack([np.maximum(least_scales(x), reference), others])
    scale, cost = EVERY_SCALE[candidates], np.zeros(candidates.shape, "f4")
    for column, weight in zip(x.T[:, :, None], weights.T[:, :, None], strict=True):
        cost += (column - np.rint(column * (np.float32(1) / scale)) * scale) ** 2 * weight
    cost[:, 0] *= np.float32(1 - 2**-10)
    best = candidates[np.arange(len(x)), (cost.view("i4") >> 5).argmin(axis=1)]
    scaled = (x / EVERY_SCALE[best, None]).astype(float)
    return block_bytes(best, np.trunc(scaled + np.copysign(0.5, scaled)))


def test_the_refined_method_is_the_search_in_the_spec():
    x = np.ldexp(normal(3000, 32), np.arange(3000)[:, None] % 48 - 28)
    others = np.minimum(least_scales(x) + 3 * np.arange(31), 0x7BFF)
    np.testing.assert_array_equal(encode(x, method="refined"), best_of(x, others, np.ones_like(x)))


def uneven(*shape, seed=0):
    """Importances over many orders of magnitude, as a network's are."""
    return np.exp(3 * normal(*shape, seed=seed).astype(float))


@given(values(), st.integers(0, 1000), st.sampled_from([0, 0.5, 1]))
def test_the_weighted_methods_guarantees(x, seed, idle):
    importance = uneven(32, seed=seed) * (np.arange(32) >= 32 * idle)
    packed, reference = encode(x, importance=importance), encode(x)
    scales = blocks(packed)["scale"].astype(float)
    errors = decode(packed).astype(float) - x
    assert (np.abs(errors) <= scales / 2).all()
    assert blocks(packed)["codes"].min() >= -127
    assert (scales <= 2 * EVERY_SCALE[least_scales(x)]).all()
    assert check(x, packed).ok
    weights = block_weights(importance)[0]
    ours, theirs = (e**2 @ weights for e in (errors, decode(reference).astype(float) - x))
    assert (ours <= theirs)[blocks(reference)["scale"][:, 0] >= 2.0**-14].all()


def test_the_weighted_method_is_the_search_in_the_spec():
    x = np.ldexp(normal(3000, 32), np.arange(3000)[:, None] % 48 - 28)
    importance = uneven(3000, 32)
    shares = np.floor(importance / importance.max(axis=1, keepdims=True) * 2**24).astype(int)
    weights = shares * 31743 // shares.sum(axis=1, keepdims=True) + 32
    least, divisors = least_scales(x), np.arange(256, 192, -1)
    positions = np.rint(x * (np.float32(256) / EVERY_SCALE[least])).astype(int)
    errors = (positions[..., None] * divisors).astype("i2").astype(int)
    totals = ((errors**2 >> 16) * weights[..., None] >> 16).sum(axis=1)
    divisor = divisors[(totals * (2**32 // divisors**2) >> 8).argmin(axis=1), None]
    with np.errstate(over="ignore"):
        centre = (EVERY_SCALE[least] * 256 / divisor.astype("f4")).astype("f2").view("u2")
        most = np.minimum((EVERY_SCALE[least] * 2).astype("f2").view("u2"), 0x7BFF)
    others = np.clip(centre + np.arange(-3, 4), least, most)
    expected = best_of(x, others, weights.astype("f4"))
    found = encode(x.reshape(1, -1), importance=importance.reshape(-1))
    np.testing.assert_array_equal(found.reshape(-1, 34), expected)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_every_finite_16_bit_input(dtype):
    every = every_finite(dtype)
    every = every[np.abs(every.astype("f4")) < 8_321_040]
    # Each value is once a block's largest, and 31 times among the smaller ones.
    ordered = every[np.argsort(np.abs(every.astype("f4")), kind="stable")]
    x = ordered[np.maximum(np.arange(every.size)[:, None] - 37 * np.arange(32), 0)]
    np.testing.assert_array_equal(encode(x), by_the_formula(x.astype("f4")))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
def test_every_finite_scale_with_every_code(dtype):
    scales, codes = every_finite(np.float16), np.arange(-128, 128).reshape(8, 32)
    for some in codes:
        with np.errstate(over="ignore"):
            expected = (scales.astype("f4")[:, None] * some.astype("f4")).astype(dtype)
        fits = np.isfinite(expected.astype("f4")).all(axis=1)
        packed = block_bytes(scales.view("u2"), some)
        assert decode(packed[fits], dtype=dtype).tobytes() == expected[fits].tobytes()
        for block in packed[~fits][:3]:
            with pytest.raises(DataError, match="too large for float16"):
                decode(block, dtype=dtype)


@pytest.mark.parametrize(("form", "dtype"), [(FLOAT16, np.float16), (BFLOAT16, BF16)])
def test_conversions_round_every_tie_as_numpy_does(form, dtype):
    narrow = np.arange(1 << 16, dtype="u2").view(dtype)
    wide = np.empty(narrow.size, "f4")
    runs.recast_run(narrow, form, wide, FLOAT32, 0, narrow.shape)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(wide, narrow.astype("f4"))
    exact = np.sort(every_finite(dtype).astype(float))
    ties = ((exact[1:] + exact[:-1]) / 2).astype("f4")
    x = np.hstack([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), wide]).astype("f4")
    out = np.empty(x.size, dtype)
    runs.recast_run(x, FLOAT32, out, form, 0, x.shape)
    np.testing.assert_array_equal(out.astype("f4"), x.astype(dtype).astype("f4"))


@pytest.mark.parametrize("method", ["reference", "refined"])
def test_the_bytes_do_not_depend_on_the_length(method):
    x = normal(50, 32)
    whole = encode(x, method=method)
    for count in range(50):
        np.testing.assert_array_equal(encode(x[:count], method=method), whole[:count])
        np.testing.assert_array_equal(error_bound(whole[:count]), error_bound(whole)[:count])


@pytest.mark.parametrize("vectors", [1, 2, 3, 13])
@pytest.mark.parametrize("width", [32, 160, 8192])
def test_products_are_as_accurate_as_numpys_in_float32(vectors, width):
    x, packed = (
        normal(vectors, width) * uneven(width).astype("f4"),
        encode(normal(301, width, seed=1)),
    )
    exact = x.astype(float) @ decode(packed).T
    ours, plain = (np.linalg.norm(y - exact) for y in (matmul(x, packed), x @ decode(packed).T))
    assert ours < 2 * max(plain, np.linalg.norm(exact) * 2.0**-23)


@pytest.mark.parametrize("vectors", [1, 32])
def test_a_product_with_unit_vectors_decodes_every_scale_and_code(vectors):
    scales = every_finite(np.float16).view("u2")
    packed = block_bytes(scales, (np.arange(scales.size)[:, None] + 8 * np.arange(32)).astype("i1"))
    found = np.vstack([matmul(x, packed) for x in np.eye(32, dtype="f4").reshape(-1, vectors, 32)])
    np.testing.assert_array_equal(found, decode(packed).T)


def forbid(address, size):
    if os.name == "nt":
        no_access, before = 1, ctypes.c_ulong()
        assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0


def guarded(array, at_end):
    """A copy that touches an unreadable page, before it or after it."""
    page = mmap.PAGESIZE
    inner = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in (0, page + inner):
        forbid(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(page))
    start = page + (inner - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(("form", "dtype"), [(FLOAT32, np.float32), (BFLOAT16, BF16)])
def test_no_kernel_leaves_its_buffers(at_end, form, dtype):
    for count in range(1, 35):
        x = guarded(normal(count, 32, dtype=dtype), at_end)
        packed, back = guarded(encode(x), at_end), guarded(x, at_end)
        importance = uneven(count * 32)
        weights = guarded(block_weights(importance), at_end)
        packer = packer_for("Q8_0", weighted=True)
        packer._replace(importance=Importance(1, lambda *_, row=weights: row)).pack(
            x, form, packed, 0, (x.size,)
        )
        assert packed.tobytes() == encode(x.ravel(), importance=importance).tobytes()
        for method in ("refined", "reference"):
            encode(x, out=packed, method=method)
        assert check(x, packed).exact
        if not packed.ctypes.data % 16:
            packed[...] = 0
            packer_for("Q8_0").pack(x, form, packed, 0, x.shape, stream=True)
            np.testing.assert_array_equal(packed, encode(x))
        for stream in (False, True):
            runs.decode_run(q8_0, packed, back, form, 0, stream)
            assert back.tobytes() == decode(packed, dtype=dtype).tobytes()
        part = FloatRun(guarded(x.ravel()[: count * 7], at_end), form)
        assert compare_runs(part, part).signal > 0
        bounds = guarded(np.zeros(count, "f4"), at_end)
        runs.bound_run(packed, bounds, 0)
        assert bounds.all()
        few, out = (
            guarded(x.ravel()[: count * 3], at_end),
            guarded(np.zeros(count * 3, "f2"), at_end),
        )
        runs.recast_run(few, form, out, FLOAT16, 0, few.shape)
        np.testing.assert_array_equal(out, few.astype("f4").astype("f2"))
        columns = guarded(normal(288, 15 + count, dtype=dtype), at_end).T
        np.testing.assert_array_equal(encode(columns), encode(columns.copy()))


@pytest.mark.parametrize("name", Goldens().manifest["types"])
def test_no_type_leaves_its_buffers_and_each_narrows_as_numpy_does(name):
    format, (all_packed, all_values) = format_named(name), golden_blocks(name)
    fits = (np.abs(all_values) < 65520).all(axis=1)
    outputs = [(FLOAT32, "f4", False), (FLOAT16, "f2", True), (BFLOAT16, BF16, False)]
    for count, at_end in itertools.product([1, 2, 127, 128, 136], [False, True]):
        chosen = np.resize(np.flatnonzero(fits)[::-1], count)
        packed = guarded(all_packed[chosen], at_end)
        runs.require_finite_blocks(format, packed, 0)
        for form, dtype, stream in outputs:
            expected = all_values[chosen].astype(dtype)
            out = guarded(np.zeros_like(expected), at_end)
            runs.decode_run(format, packed, out, form, 0, stream and not out.ctypes.data % 16)
            assert out.tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", Goldens().manifest["encoders"])
def test_no_encoder_leaves_its_buffers_and_no_block_depends_on_its_lane(name):
    goldens, format = Goldens(), format_named(name)
    matrix, importance = goldens.encoder_input(name)
    row_blocks = importance.size // format.block_values
    for encoder in encoders_of(name):
        stored = goldens.encoded(name, bool(encoder.weights))
        golden = np.frombuffer(stored, "u1").reshape(len(matrix), -1)
        unit = row_blocks if encoder.whole_rows else 1
        for count, at_end in itertools.product([1, 7, 65], [False, True]):
            rows, size = np.arange(count, 2 * count) % len(matrix), count * unit
            x = guarded(matrix[rows].ravel()[: size * format.block_values], at_end)
            expected = golden[rows].ravel()[: size * format.block_bytes]
            out = guarded(np.zeros_like(expected), at_end)
            weights = (guarded(importance, at_end), row_blocks, 0) if encoder.weights else ()
            assert encoder.compile(FLOAT32, False)(x, out, size, *weights) == DONE
            assert out.tobytes() == expected.tobytes()


@pytest.mark.parametrize("at_end", [False, True])
def test_no_product_leaves_its_buffers(at_end):
    sizes = itertools.product([1, 2, 3, 7, 13, 17, 128], [1, 3, 4, 13, 24, 49, 97], [32, 128, 160])
    for vectors, rows, width in sizes:
        x, packed = normal(vectors, width), encode(normal(rows, width, seed=1))
        out = guarded(np.zeros((vectors, rows), "f4"), at_end)
        matmul(guarded(x, at_end), guarded(packed, at_end), out=out)
        np.testing.assert_allclose(out, x @ decode(packed).T, atol=1e-4)


@pytest.mark.parametrize("name", ["Q5_1", "Q6_K", "IQ4_XS"])
@pytest.mark.parametrize("at_end", [False, True])
def test_measuring_blocks_stays_in_its_buffers(name, at_end):
    x = normal(3, format_named(name).block_values)
    packed = guarded(encode(x, type=name).view("u1"), at_end)
    x[1] = x[1, ::-1]
    arguments = format_named(name), FloatRun(guarded(x, at_end), FLOAT32), packed
    y, (found, squares) = decode(packed, type=name), measure(*arguments, with_squares=True)
    expected = [(x**2).sum(axis=1), ((y - x) ** 2).sum(axis=1), np.abs(y - x).max(axis=1)]
    np.testing.assert_allclose(
        [*np.ravel(found), squares], [*np.ravel(expected), (y**2).sum()], 1e-4
    )
    records = packed.view(format_named(name).dtype).reshape(-1)
    assert (scales_of(format_named(name), packed) >= np.abs(records["scale"])).all()


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(("form", "dtype"), [(FLOAT32, np.float32), (BFLOAT16, BF16)])
def test_a_low_rank_product_adds_in_order_and_stays_in_its_buffers(at_end, form, dtype):
    for rows, columns, rank in itertools.product([1, 4, 7], [5, 16, 528, 1100], [1, 19]):
        base, left = normal(rows, columns, dtype=dtype), normal(rows, rank, seed=1)
        right, out = normal(rank, columns, seed=2), guarded(np.zeros(base.shape, "f4"), at_end)
        run, panels = FloatRun(guarded(base.ravel(), at_end), form), low_rank.as_panels(right)
        low_rank.add_low_rank(run, guarded(left, at_end), guarded(panels, at_end), 0.3, out)
        product = sum(left[:, [term]] * right[term] for term in range(rank))
        np.testing.assert_array_equal(out, base.astype("f4") + product * np.float32(0.3))
        squares = np.pad(out, [(0, 0), (0, -columns % 16)]).astype(float) ** 2
        sums = sum(squares.reshape(rows, -1, 16).swapaxes(0, 1))
        while sums.shape[1] > 1:
            sums = np.add(*np.hsplit(sums, 2))
        np.testing.assert_array_equal(low_rank.squared_norms(out), sums[:, 0])


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(("form", "dtype"), [(FLOAT32, np.float32), (BFLOAT16, BF16)])
def test_scaling_takes_the_columns_first_and_stays_in_its_buffers(at_end, form, dtype):
    for rows, columns in itertools.product([1, 3], [1, 32, 77]):
        x, factors = normal(rows, columns, dtype=dtype), (normal(rows), normal(columns, seed=1))
        out = guarded(np.zeros(x.shape, "f4"), at_end)
        scale_run(guarded(x, at_end), form, *(guarded(each, at_end) for each in factors), out)
        np.testing.assert_array_equal(out, x.astype("f4") * factors[1] * factors[0][:, None])

"""What LLVM emits for CPUs that the tests may not be running on."""

import re

import pytest
from llvmlite import binding

from q8codec.codec import runs
from q8codec.formats.compare import sum_errors
from q8codec.formats.encoders.kernels import encode_weighted
from q8codec.formats.floats import FLOAT16, FLOAT32
from q8codec.formats.q8_0.check import check_blocks
from q8codec.formats.q8_0.decode import q8_0
from q8codec.formats.q8_0.encode import encode_reference
from q8codec.formats.q8_0.product import multiply_batch, multiply_vectors
from q8codec.formats.q8_0.refine import encode_refined
from q8codec.formats.registry import FORMAT_IDS, encoders_of, format_named
from q8codec.jit.target import Target

VARIANTS = [
    (encode_reference, {"form": FLOAT16, "stream": True}),
    (encode_refined, {"form": FLOAT16, "stream": False, "weighted": False}),
    (encode_refined, {"form": FLOAT16, "stream": False, "weighted": True}),
    (runs.decode_blocks, {"format": q8_0, "form": FLOAT16, "stream": True, "careful": False}),
    (multiply_vectors, {"together": 1}),
    (multiply_vectors, {"together": 5}),
    (multiply_batch, {}),
    (check_blocks, {"form": FLOAT16}),
    (sum_errors, {"source_form": FLOAT16, "stored_form": FLOAT32, "wide": False}),
    (runs.recast_floats, {"old": FLOAT32, "new": FLOAT16}),
]
X86 = ["x86_64-unknown-linux-gnu", "x86_64-apple-darwin", "x86_64-pc-windows-msvc"]
ARM = ["aarch64-unknown-linux-gnu", "arm64-apple-darwin"]


def assembly(kernel, target, options):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        binding.Target.from_triple(target.triple)
    except RuntimeError:
        pytest.skip("this llvmlite has no such back end")
    module, machine, _ = kernel.lower(target, **options)
    code = machine.emit_assembly(module)
    assert not re.findall(
        r"\w*(?:truncsfhf|extendhfsf|gnu_[fh]2[fh]|rintf|roundevenf|sqrtf|fmaf)\w*", code
    )
    return code


@pytest.mark.parametrize("triple", X86 + ARM)
@pytest.mark.parametrize(
    ("kernel", "options"), VARIANTS, ids=[k.body.__name__ for k, _ in VARIANTS]
)
def test_kernels_are_vector_code_that_calls_only_the_c_library(triple, kernel, options):
    code = assembly(kernel, Target(triple, "x86-64" if triple in X86 else "generic", ""), options)
    if triple in X86:
        vector, scalar = r"\b(?:mul|add|div|cvtdq2)ps\b", r"\bcvtt?s[is]2s[is]"
    else:
        vector, scalar = (
            r"\bf(?:mul|mla|div|cvtn|cmeq)\S*\s.*\.4s|\bf\w+\.4s",
            r"\bfcvtz[su]\s+[wx]",
        )
    assert len(re.findall(vector, code)) >= 8
    assert len(re.findall(scalar, code)) <= 4  # a few scales, never a block's codes


CPUS = [
    Target(X86[0], "skylake-avx512", "+avx2,+f16c,+avx512f,+avx512bw,+avx512vl"),
    Target(X86[2], "nehalem", "+ssse3"),
    Target(ARM[1], "apple-m1", ""),
]


@pytest.mark.parametrize("target", CPUS, ids=lambda target: target.cpu)
def test_every_type_converts_its_codes_a_vector_at_a_time(target):
    for name in FORMAT_IDS:
        options = {"format": format_named(name), "form": FLOAT32, "stream": True, "careful": False}
        code = assembly(runs.decode_blocks, target, options)
        assert re.search(r"mulps|fmadd\d+ps|fm(?:ul|la)\b.*\.4s", code), name
        assert len(re.findall(r"cvtsi2ss|scvtf\s+s\d", code)) <= 2, name


@pytest.mark.parametrize("target", CPUS, ids=lambda target: target.cpu)
@pytest.mark.parametrize("name", ["Q4_K", "IQ4_NL"])
def test_the_searches_are_vector_code_that_fuses_nothing(target, name, monkeypatch):
    monkeypatch.setattr(
        encode_weighted, "variant", lambda steps, form: {"steps": steps, "form": form}
    )
    code = assembly(encode_weighted, target, encoders_of(name)[1].compile(FLOAT16, False))
    assert re.search(r"sqrtps|fsqrt\b.*\.4s", code)
    assert not re.search(r"fn?m(?:add|sub|la|ls)|divss|fdiv\s+s\d", code)

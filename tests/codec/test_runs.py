"""No caller can hand a kernel a buffer that it would overrun."""

import numpy as np
import pytest

from q8codec.codec import runs
from q8codec.codec.packer import packer_for
from q8codec.formats.floats import FLOAT16, FLOAT32
from q8codec.formats.q8_0.decode import q8_0
from q8codec.jit.kernel import kernel
from q8codec.judging.checking import check_run

# Each call, with the bytes of its input and of its output.
CALLS = {
    "encode": (lambda a, b: packer_for("Q8_0").pack(a, FLOAT32, b, 0, (64,)), 256, 68),
    "decode": (lambda a, b: runs.decode_run(q8_0, a, b, FLOAT32, 0), 68, 256),
    "recast": (lambda a, b: runs.recast_run(a, FLOAT16, b, FLOAT32, 0, (64,)), 128, 256),
    "bound": (lambda a, b: runs.bound_run(a, b, 0), 68, 8),
    "check": (lambda a, b: check_run(a, FLOAT32, b, 0, (64,)), 256, 68),
}


def zeros(size):
    return np.zeros(size, np.uint8)


@pytest.mark.parametrize("name", CALLS)
def test_wrong_buffers_are_refused(name):
    call, read, written = CALLS[name]
    call(zeros(read), zeros(written))
    wrong = [
        (zeros(read), zeros(written - 1)),
        (zeros(read - 1), zeros(written)),
        (zeros(read)[::-1], zeros(written)),
        (zeros(read), zeros(written)[::-1]),
    ]
    if name != "check":  # which only reads
        wrong.append((zeros(read), np.frombuffer(bytes(written), np.uint8)))
    for source, target in wrong:
        with pytest.raises(ValueError, match="contiguous"):
            call(source, target)


def test_a_streamed_output_must_be_aligned():
    with pytest.raises(ValueError, match="multiple of 16"):
        runs.decode_run(q8_0, zeros(34), zeros(132)[4:], FLOAT32, 0, stream=True)


def test_a_kernels_arguments_must_say_what_they_are():
    def body(program, count: int):
        pass

    with pytest.raises(TypeError, match="an Address or an Int64"):
        kernel(body)

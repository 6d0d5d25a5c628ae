"""Whole runs of `q8 conform` on the C programs that the tests use. Each should take under 2 s."""

import sys
from pathlib import Path

from harness import Q8, duration, heading, process, row, scratch

sys.path.append(str(Path(__file__).parent.parent / "tests/helpers"))
import planted

ROUNDS = 5
Q4_0 = planted.DECODERS["Q4_0"]
RUNS = [
    ("a sound encoder", ["encode"], planted.ENCODER, 0),
    ("an encoder with two known mistakes", ["encode"], planted.FIRST_ENCODER, 1),
    ("an encoder with an unknown one", ["encode"], planted.ENCODER.replace("roundf", "ceilf"), 1),
    ("a sound Q8_0 decoder", ["decode"], planted.DECODERS["Q8_0"], 0),
    ("a sound Q4_0 decoder", ["decode", "--type", "Q4_0"], Q4_0, 0),
    (
        "a Q4_0 decoder with a known mistake",
        ["decode", "--type", "Q4_0"],
        planted.edited(Q4_0, *planted.INTERLEAVED),
        1,
    ),
]

if __name__ == "__main__":
    heading("Program", "Whole run", "Peak MiB")
    for name, arguments, source, status in RUNS:
        with scratch() as folder:
            command = Q8, "conform", *arguments, "--", planted.compiled(source, folder)
            runs = [process(*command, status=status) for _ in range(ROUNDS)]
        row(name, duration(min(runs)[0]), f"{max(memory for _, memory in runs):.0f}")

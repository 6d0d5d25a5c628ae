"""Small C programs with mistakes planted in them, as edits of a sound program's text."""

import re
import subprocess

from support import ROOT

PAGE = (ROOT / "docs/conform.md").read_text("utf-8")


def fenced(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)


def edited(source, *edits):
    for old, new in edits:
        assert old in source, old
        source = source.replace(old, new)
    return source


def compiled(source, folder, *flags):
    (folder / "program.c").write_text(source)
    command = ["cc", "-O2", *flags, "program.c", "-o", "program", "-lm"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "program"


FIRST_ENCODER = fenced("c")[0]
ENCODER = edited(FIRST_ENCODER, *re.findall(r"^-(.*)\n\+(.*)", fenced("diff")[0], re.M))

_SCALE, _R, _CODE = "block.scale = d;", "d ? 1 / d : 0", "(int) roundf(x[i] * r)"
_BITS = "unsigned short *bits = (void *) &block.scale;"
_WRITE = "fwrite("
_FIELDS = "_Float16 scale; signed char codes[32];"
_ALIASING = ("int main", '#pragma GCC optimize "no-strict-aliasing"\nint main')

EVEN = ("roundf", "rintf")
TRUNCATED = ("roundf", "")
DIVIDED = ("x[i] * r", "d ? x[i] / d : 0")
FROM_MAXIMUM = (_R, "m ? 127 / m : 0")
FROM_STORED = (_R, "block.scale ? 1 / (float) block.scale : 0")
BY_128 = ("m / 127", "m / 128")
DOUBLE = [("float d", "double d"), ("float r", "double r"), ("m / 127", "m / 127.0")]
CLAMPED = ("= (int) roundf(x[i] * r)", "= fmaxf(-127, fminf(127, roundf(x[i] * r)))")
TRUNCATED_SCALE = [_ALIASING, (_SCALE, f"{_SCALE} {_BITS} *bits -= block.scale > d;")]
FLUSHED = (_WRITE, f"if (d < 0x1p-14) block.scale = 0; {_WRITE}")
BIG_ENDIAN = (_WRITE, f"char *b = (char *) &block.scale, c = b[0]; b[0] = b[1], b[1] = c; {_WRITE}")
CODES_FIRST = (_FIELDS, "signed char codes[32]; _Float16 scale;")

# The names that each must get, and its edits.
ENCODER_MISTAKES = [
    (["halves to even"], [EVEN]),
    (["halves upward"], [(_CODE, "(int) floor(x[i] * r + 0.5)")]),
    (["halves upward"], [(_CODE, "(int) floorf(x[i] * r + 0.5f)")]),
    (["adding 0.5 to round"], [(_CODE, "(int) (x[i] * r + copysignf(0.5f, x[i]))")]),
    (["adding 0.5 to round"], [(_CODE, "(int) (x[i] * r + 0.5)")]),
    (["truncated codes"], [TRUNCATED]),
    (["x / d"], [DIVIDED]),
    (["x * (127 / m)"], [FROM_MAXIMUM]),
    (["x / m * 127"], [("x[i] * r", "m ? x[i] / m * 127 : 0")]),
    (["x / m * 127"], [("x[i] * r", "m ? x[i] * 127 / m : 0")]),
    (["reciprocal of the stored scale"], [FROM_STORED]),
    (["reciprocal of the stored scale"], [FROM_STORED, CLAMPED]),
    (["reciprocal of the stored scale"], [("x[i] * r", "d ? x[i] / (float) block.scale : 0")]),
    (["no test for d = 0"], [(_R, "1 / d"), CLAMPED]),
    (["m * (1 / 127)"], [("m / 127", "m * (1.0f / 127)")]),
    (["dividing by 128"], [BY_128]),
    (["dividing by 128"], [BY_128, CLAMPED]),
    (["maximum without abs"], [("fabsf", "")]),
    (["maximum without abs"], [("fmaxf(m, fabsf(x[i]))", "x[i] > m ? x[i] : m")]),
    (["float64 arithmetic"], [*DOUBLE, ("roundf", "round")]),
    (["float64 arithmetic"], [("roundf(x[i]", "round((double) x[i]")]),
    (["float64 arithmetic"], [("float r", "double r"), ("1 / d", "1.0 / d"), ("roundf", "round")]),
    (
        ["flushed float32 subnormals"],
        [(_SCALE, f"if (d < 0x1p-126) d = 0; {_SCALE}")],
    ),
    (["truncated scale"], TRUNCATED_SCALE),
    (["scale ties away from zero"], [(_SCALE, "block.scale = d * (1 + 0x1p-40);")]),
    (["flushed subnormal scale"], [FLUSHED]),
    (["flushed subnormal scale"], [(_SCALE, f"if (d < 0x1p-14) d = 0; {_SCALE}")]),
    (["unsigned codes"], [(_CODE, f"128 + {_CODE}")]),
    (["unsigned codes"], [(_CODE, f"fmaxf(0, {_CODE})")]),
    (["swapped fields"], [CODES_FIRST]),
    (["swapped byte order"], [BIG_ENDIAN]),
    (["x * (127 / m)", "halves to even"], [FROM_MAXIMUM, EVEN]),
    (["truncated scale", "flushed subnormal scale"], [*TRUNCATED_SCALE, FLUSHED]),
    (
        ["float64 arithmetic", "halves upward"],
        [*DOUBLE, (_CODE, "(int) (floor(x[i] * r) + (x[i] * r - floor(x[i] * r) >= 0.5))")],
    ),
    (
        ["truncated scale", "x / d", "truncated codes", "swapped fields", "swapped byte order"],
        [*TRUNCATED_SCALE, DIVIDED, TRUNCATED, CODES_FIRST, BIG_ENDIAN],
    ),
]

_COUNTED = ("float x[32];", "float x[32]; int n = 0;")
UNKNOWN_ENCODER_MISTAKES = {
    "dividing by 126": [("m / 127", "m / 126")],
    "rounding up": [("roundf", "ceilf")],
    "halves toward zero": [(_CODE, "(int) copysignf(ceil(fabsf(x[i] * r) - 0.5), x[i])")],
    "the last value left out of the maximum": [("i < 32; i++) m", "i < 31; i++) m")],
    "the maximum kept from block to block": [("float m = 0", "static float m = 0")],
    "an epsilon": [(_R, "1 / (d + 1e-30f)")],
    "a negative zero's sign in the scale": [(_SCALE, "block.scale = m ? d : x[0];")],
    "one scale": [(_WRITE, f"if (block.scale == 1.5 + 0x1p-10) block.scale = 1.5; {_WRITE}")],
    "one tie in one lane": [(_CODE, f"{_CODE} + (i == 19 && x[i] * r == -101.5)")],
    "a 16-bit count": [_COUNTED, (_WRITE, f"block.codes[0] ^= n++ == 65536; {_WRITE}")],
    "halves to even and one bad block": [
        EVEN,
        _COUNTED,
        (_WRITE, f"block.codes[0] ^= n++ == 90000; {_WRITE}"),
    ],
}

_DECODER = """#include <stdio.h>
int main(void) {
    struct { _Float16 scale; CODES; } block;
    while (fread(&block, sizeof block, 1, stdin)) {
        float d = block.scale, y[32];
        for (int i = 0; i < 32; i++) y[i] = d * (CODE);
        fwrite(y, sizeof y, 1, stdout);
    }
}"""
DECODERS = {
    "Q8_0": edited(_DECODER, ("CODES", "signed char codes[32]"), ("CODE", "block.codes[i]")),
    "Q4_0": edited(
        _DECODER,
        ("CODES", "unsigned char codes[16]"),
        ("CODE", "(block.codes[i % 16] >> 4 * (i / 16) & 15) - 8"),
    ),
}

_D = "float d = block.scale"
HIGH_FIRST = (">> 4 *", ">> 4 - 4 *")
INTERLEAVED = [("i % 16", "i / 2"), ("i / 16", "i % 2")]
SCALE_SWAPPED = (_D, f"char *b = (char *) &block.scale, c = b[0]; b[0] = b[1], b[1] = c; {_D}")

DECODER_MISTAKES = [
    ("Q8_0", ["unsigned codes"], [("signed char", "unsigned char")]),
    ("Q8_0", ["unsigned codes"], [("signed char", "unsigned char"), ("[i])", "[i] - 128)")]),
    ("Q8_0", ["swapped fields"], [CODES_FIRST]),
    ("Q8_0", ["swapped byte order"], [SCALE_SWAPPED]),
    ("Q8_0", ["flushed subnormal scale"], [("y[32];", "y[32]; d *= d * d >= 0x1p-28;")]),
    (
        "Q8_0",
        ["values rounded to fp16"],
        [("= d * (block.codes[i])", "= (_Float16) (d * block.codes[i])")],
    ),
    ("Q8_0", ["sign of zero"], [("y[i] = ", "y[i] = !block.codes[i] ? 0 : ")]),
    ("Q8_0", [], [("(block.codes[i])", "(block.codes[i] + (block.codes[i] == -128))")]),
    ("Q8_0", [], [("y[32];", "y[32]; d += d == -1.5 - 0x1p-10;")]),
    ("Q4_0", ["high nibble first"], [HIGH_FIRST]),
    ("Q4_0", ["interleaved nibbles"], INTERLEAVED),
    ("Q4_0", ["unsigned codes"], [(" - 8", "")]),
    (
        "Q4_0",
        ["swapped byte order", "high nibble first", "interleaved nibbles"],
        [SCALE_SWAPPED, HIGH_FIRST, *INTERLEAVED],
    ),
    ("Q4_0", [], [(" - 8", " - 7")]),
]

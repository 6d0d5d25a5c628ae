"""`check` and `q8 verify` name the same mistakes, from the values that they are given."""

import ml_dtypes
import numpy as np
import pytest

import planted
from q8codec import check
from q8codec.conform.running import run_program
from support import f32, normal, raw_gguf

pytestmark = pytest.mark.compiler


@pytest.mark.parametrize(
    ("name", "edits"),
    [
        ("halves to even", [planted.EVEN]),
        ("x / d", [planted.DIVIDED]),
        ("x * (127 / m)", [planted.FROM_MAXIMUM]),
        ("x * (127 / m) and halves to even", [planted.FROM_MAXIMUM, planted.EVEN]),
        ("reciprocal of the stored scale", [planted.FROM_STORED]),
        ("truncated codes", [planted.TRUNCATED]),
        ("swapped byte order", [planted.BIG_ENDIAN]),
        ("swapped fields", [planted.CODES_FIRST]),
    ],
)
def test_each_mistake_gets_its_own_name(q8, tmp_path, name, edits):
    x = normal(512, 512, dtype=ml_dtypes.bfloat16).astype("f4")
    program = planted.compiled(planted.edited(planted.ENCODER, *edits), tmp_path)
    packed = run_program([program], x.tobytes(), seconds=60, most_bytes=x.nbytes).stdout
    np.save("x.npy", x)
    (tmp_path / "x.q8").write_bytes(packed)
    raw_gguf(tmp_path / "x.gguf", [f32("t", x)])
    raw_gguf(tmp_path / "q.gguf", [("t", x.shape, 8, packed)])
    for text in [
        check(x, packed).explain(),
        q8("verify", "x.q8", "--source", "x.npy").out,
        q8("verify", "q.gguf", "--source", "x.gguf").out,
    ]:
        assert f"blocks examined: {name}\n" in f"{text}\n", text

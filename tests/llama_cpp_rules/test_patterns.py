"""`--tensor-type` matches the names that it matches in llama-quantize, or is refused."""

import pytest

import llama_cpp
from q8codec import DataError, quantize_model
from support import TINY

MATCHES = {
    r"blk\.[[:digit:]]+\.attn_v": 2,
    r"blk\.[^[:alpha:]0]\.ATTN_[kv]": 2,
    r"blk[[:punct:]]0[.]ffn[_[:space:]]up": 1,
    r"attn_[q||k&&v~~]\.": 6,
    r"attn_[]v]": 0,
    r"attn_[^]\.": 6,
    r"blk\.(?!0)\d\.attn_[[v]": 1,
}


def made(dest, pattern):
    return quantize_model(TINY, dest, type="Q4_0", tensor_types={pattern: "Q5_1"})


@pytest.mark.parametrize(("pattern", "count"), MATCHES.items())
def test_sets_are_read_as_in_c_plus_plus(tmp_path, pattern, count):
    assert sum(t.type == "Q5_1" for t in made(tmp_path / "o", pattern).tensors) == count


@pytest.mark.llama
@pytest.mark.parametrize("pattern", MATCHES)
def test_the_file_is_llama_quantizes(tmp_path, pattern):
    theirs = tmp_path / "theirs"
    llama_cpp.run("llama-quantize", "--tensor-type", f"{pattern}=q5_1", TINY, theirs, "Q4_0")
    assert made(tmp_path / "o", pattern).outputs[0].read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize("pattern", [r"blk\.\D", r"v\Z", "[[.a.]]", "[[:digits:]]", "[a", "(a"])
def test_what_would_match_otherwise_is_refused(tmp_path, pattern):
    with pytest.raises(DataError, match="the pattern"):
        made(tmp_path / "o", pattern)

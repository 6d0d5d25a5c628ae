import random
import struct
import tracemalloc

import pytest

import fuzz
from q8codec import DamagedFileError, Q8Error
from q8codec.files.opening import open_model
from support import rewrite

KINDS = ["gguf", "safetensors", "numpy"]
EXTREMES = [0, 1, 9, 2**31, 2**32 - 1, 2**63, 2**64 - 1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_cut_at_any_offset_gives_our_own_error(tmp_path, kind):
    for seed in fuzz.seeds(kind, tmp_path)[:2]:
        assert fuzz.exercise(seed, tmp_path)
        # The GGUF seed ends in 4 bytes of padding, without which it is still whole.
        for size in range(len(seed) - 4 * (kind == "gguf")):
            rewrite(tmp_path / "cut", seed[:size])
            with pytest.raises(Q8Error, match="truncated"):
                open_model(tmp_path / "cut")


@pytest.mark.parametrize("kind", KINDS)
def test_seeded_mutations(tmp_path, kind):
    chance, seeds, opened = random.Random(0), fuzz.seeds(kind, tmp_path), []
    for _ in range(400):
        data = bytearray(chance.choice(seeds))
        for _ in range(chance.randint(1, 3)):
            place = chance.randrange(len(data))
            extreme = struct.pack("<Q", chance.choice(EXTREMES))
            patch = chance.choice([extreme, chance.randbytes(1), b"%d" % chance.randrange(10)])
            data[place : place + len(patch)] = patch
        opened.append(fuzz.exercise(bytes(data), tmp_path))
    assert 0 < sum(opened) < len(opened)


@pytest.mark.parametrize(
    "start",
    [
        b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
        b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60),
        b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**29),
        b"GGUF" + struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 0, 2**27 + 1),
        b"GGUF" + struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 8, 2**24),
        struct.pack("<Q", 2**27) + b'{"a"',
        struct.pack("<Q", 2**62) + b'{"a"',
    ],
)
def test_wild_claims_are_refused_without_reading_on(tmp_path, start):
    with open(tmp_path / "m", "wb") as file:
        file.write(start)
        file.truncate(1 << 28)
    tracemalloc.start()
    with pytest.raises(DamagedFileError, match=r"limit|truncated"):
        open_model(tmp_path / "m")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20

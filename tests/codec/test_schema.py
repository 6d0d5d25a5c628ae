"""The public Construct schemas, on llama.cpp's blocks and inside other structures."""

import numpy as np
import pytest
from construct import Const, ConstructError, Int32ul, PrefixedArray, Struct

import block_types
from q8codec import DataError, blocks, decode, encode, schema
from support import ROOT, normal
from type_goldens import golden_blocks


def as_lists(value):
    """What Construct parsed or NumPy viewed, as nested lists of numbers."""
    if isinstance(value, dict):
        return [as_lists(item) for key, item in value.items() if not key.startswith("_")]
    return [as_lists(item) for item in value] if np.iterable(value) else value


@pytest.mark.parametrize("name", block_types.NAMES)
def test_every_type_parses_as_numpy_views_it_and_builds_the_same_bytes(name):
    packed = golden_blocks(name)[0][:4]
    parsed = schema(name)[4].parse(packed)
    assert as_lists(parsed) == as_lists(blocks(packed.ravel(), type=name).tolist())
    assert schema(name)[4].build(parsed) == packed.tobytes()


def test_q8_0s_fields_give_llama_cpps_values():
    data = (ROOT / "fixtures/codec/smollm2.q8").read_bytes()
    expected = np.fromfile(ROOT / "fixtures/codec/smollm2.decoded", "<f4")
    parsed = schema()[len(data) // schema().sizeof()].parse(data)
    assert [block.scale * code for block in parsed for code in block.codes] == expected.tolist()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["Q8_0", "q4_k"])
def test_a_schema_inside_a_structure_of_ones_own(name, compiled):
    packed = encode(normal(512), type=name)
    packet = Struct(Const(b"VEC1"), "blocks" / PrefixedArray(Int32ul, schema(name)))
    packet = packet.compile() if compiled else packet
    count = packed.size // schema(name).sizeof()
    data = packet.build({"blocks": schema(name)[count].parse(packed)})
    assert data == b"VEC1" + count.to_bytes(4, "little") + packed.tobytes()
    last = schema(name).build(packet.parse(data).blocks[-1])
    assert decode(last, type=name)[-1] == decode(packed)[-1]


def test_building_from_numpy_and_refusing_what_does_not_fit():
    block = {"scale": np.float16(0.5), "codes": np.arange(32, dtype=np.int8)}
    assert decode(schema().build(block)).tolist() == [code / 2 for code in range(32)]
    for wrong in ({"codes": [128] * 32}, {"codes": [0] * 31}, {"scale": 1e6}):
        with pytest.raises(ConstructError):
            schema().build(block | wrong)


def test_changing_a_schema_changes_no_other():
    schema().subcons.pop()
    assert schema().sizeof() == 34


def test_a_mix_has_no_schema():
    with pytest.raises(DataError, match="mix of types"):
        schema("Q4_K_M")

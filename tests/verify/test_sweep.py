"""Changes one thing at a time in a sound model. If llama.cpp then behaves otherwise, verify fails.

Every change that verify passes is run in llama.cpp. So is a sample of those that it fails, which
shows that a run can tell. Q8_SWEEP=all tries every change, where a seeded sample is the default.
"""

import faulthandler
import multiprocessing
import os
import random
from pathlib import Path

import numpy as np
import pytest
from tokenizers import AddedToken

import llama_runtime
import q8codec
from changed_weights import CHANGES, changed, write_imatrix
from checkpoints import configure, editing_weights, rewritten
from family_goldens import GOLDENS, small_model
from q8codec.formats.registry import ENCODED_FORMATS, needs_importances
from q8codec.llama_cpp.keys import listed_keys, standard_type
from q8codec.llama_cpp.vocabulary import KINDS, SPLITTERS
from tokenizer_folders import tiny

pytestmark = pytest.mark.llama

TOKENIZERS = [
    ("qwen3", "byte-level"),
    ("mistral", "always"),
    ("gemma4-moe", "never"),
    ("bert", "wordpiece"),
    ("bert", "unigram"),
]
TEXTS = ["Hello hello, it's 12345 é!\n\n  two  spaces .", " hello", "你好 ", ""]
IDS = list(range(4, 24))
VALUES = {
    "U32": [0, 1, 2, 4, 6, 16],
    "I32": [np.int32(1), np.int32(40)],
    "F32": [0.0, 1.0, 2.0, 10_000.0],
    "BOOL": [False, True],
    "STRING": ["", "linear", "none", "yarn", "from-phi-3", "modern-bert"],
}


def behaviour(path, build):
    """The tokens of some texts, how tokens print, where a reply stops, and what is computed."""
    with llama_runtime.Model(path, build=build) as model:
        every = range(model.vocabulary_size)
        pieces = [model.text([id]) for id in every]
        texts = [*TEXTS, " a ".join(pieces)]
        with q8codec.open_gguf(path) as file:
            is_pooled = any(
                key.endswith(".pooling_type") and file.metadata[key] for key in file.metadata
            )
            is_encoder = file.metadata.get("general.architecture") in ("bert", "gemma-embedding")
        computed = (
            model.embeddings(IDS, pooled=is_pooled)
            if is_pooled or is_encoder
            else model.logits(IDS)
        )
        return (
            [
                model.tokenize(text, parse_special=parse)
                for text in texts
                for parse in (True, False)
            ],
            [pieces, [model.text([id], show_special=False) for id in every]],
            [] if is_encoder else list(filter(model.ends_generation, every)),
            [model.chat_template(name) for name in (None, "tool_use")],
            computed.tobytes(),
        )


def _send_behaviour(pipe, path, build):
    faulthandler.disable()  # llama.cpp aborts on some of the damage, which is an answer
    os.environ["GGML_NO_BACKTRACE"] = "1"  # for which it would start a debugger
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    pipe.send(behaviour(path, build))


def in_llama_cpp(path, build):
    """None if it does not run. It aborts on some files, so each gets a process of its own."""
    receiving, sending = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(
        target=_send_behaviour, args=(sending, path, build)
    )
    child.start()
    sending.close()
    with receiving:
        try:
            return receiving.recv()
        except EOFError:
            return None
        finally:
            child.join()


def other_values(key, value, chance):
    yield None
    if isinstance(value, bool):
        yield from (not value, int(value))
    elif isinstance(value, int):
        yield from (value + 1, max(value - 1, 0), 2 * value, np.int64(value), float(value))
    elif isinstance(value, float):
        yield from (value * 1.5, 0.0, np.float64(value))
    elif isinstance(value, str):
        yield from (value + "x", 1, *VALUES["STRING"])
        yield from {"model": KINDS, "pre": SPLITTERS}.get(key.rpartition(".")[2], ())
    else:
        yield from (value[:-1], value[::-1], value[0])
        for _ in range(12):
            items, at = value[:], chance.choice([*range(4), *range(len(value))]) % len(value)
            others = {
                int: range(7),
                bool: [not items[at]],
                float: [0.0, -5.5],
                str: ["h e", "</s>"],
            }
            items[at] = chance.choice(others[type(items[at])])
            yield items


def changes_of_keys(keys, chance):
    architecture = keys["general.architecture"]
    for key, value in keys.items():
        yield from ({key: other} for other in other_values(key, value, chance))
    for key in [*listed_keys(architecture), "tokenizer.chat_template.tool_use"]:
        is_read = not key.startswith("general.") or key.endswith(("name", "type", "license"))
        if key not in keys and is_read:
            kind = standard_type(key)
            # Given labels, `llama_runtime` would rank in place of pooling.
            values = [] if key.endswith("output_labels") else VALUES.get(kind.item.name, [])
            yield from ({key: [value] if kind.is_array else value} for value in values)
            yield from ({key: value} for value in ("text", [0.5]))


def sampled(changes, chance, most):
    is_whole = os.environ.get("Q8_SWEEP") == "all" or len(changes) <= most
    return changes if is_whole else chance.sample(changes, most)


def sweep(sound, source, changes, apply):
    """The changes that verify passes though llama.cpp tells them apart."""
    for build in llama_runtime.BUILDS:  # so that each process finds the library loaded
        llama_runtime.Model(sound, build=build, vocabulary_only=True).close()
    expected = {build: in_llama_cpp(sound, build) for build in llama_runtime.BUILDS}
    assert all(np.isfinite(np.frombuffer(each[-1], np.float32)).all() for each in expected.values())
    assert q8codec.verify_model(sound, source)

    def is_told_apart(path):
        return any(in_llama_cpp(path, build) != expected[build] for build in expected)

    through, can_tell = [], False
    for change in changes:
        path = apply(change)
        if not q8codec.verify_model(path, source):
            can_tell = can_tell or is_told_apart(path)
        elif is_told_apart(path):
            through.append(change)
    assert can_tell
    return through


def keys_that_get_through(folder, *, of_tokenizer):
    chance = random.Random(folder.name)
    sound = Path(q8codec.convert_model(folder, folder.with_name("m.gguf")).outputs[0])
    with q8codec.open_gguf(sound) as model:
        own = model.metadata["general.architecture"]
        changes = changes_of_keys(dict(model.metadata), chance)
        changes = [keys for keys in changes if next(iter(keys)).startswith(own) != of_tokenizer]
    changes = sampled(changes, chance, 70 if of_tokenizer else 20)
    return sweep(sound, folder, changes, lambda keys: rewritten(sound, keys))


@pytest.mark.parametrize("name", GOLDENS)
def test_no_change_of_a_hyperparameter_gets_through(tmp_path, name):
    assert keys_that_get_through(small_model(name, tmp_path), of_tokenizer=False) == []


@pytest.mark.parametrize(("name", "kind"), TOKENIZERS)
def test_no_change_of_another_key_gets_through(tmp_path, name, kind):
    folder = small_model(name, tmp_path)
    config = (folder / "config.json").read_bytes()
    added = [AddedToken(text, normalized=False) for text in ("<|endoftext|>", "<call>")]
    tiny(kind, folder, added=added, chat_template="{{ messages }}")
    (folder / "config.json").write_bytes(config)
    assert keys_that_get_through(folder, of_tokenizer=True) == []


@pytest.fixture(scope="module")
def wide_llama(tmp_path_factory):
    """With rows that hold a K-quant's block, and weights that are spread as real ones are."""
    folder, chance = (
        small_model("mistral", tmp_path_factory.mktemp("wide")),
        np.random.default_rng(0),
    )
    configure(folder, {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64})
    with editing_weights(folder) as weights:
        for name, old in weights.items():
            shape = [{64: 256, 96: 256, 32: 128}.get(size, size) for size in old.shape]
            weights[name] = ((old.ndim == 1) + 0.04 * chance.standard_t(6, shape)).astype(old.dtype)
    return folder


def blocks_of(tensor):
    """A copy of its bytes, a block to a row. Plain numbers go in blocks of 32."""
    size = 256 if tensor.type.endswith("_K") else 32
    return np.array(tensor.raw).view(np.uint8).reshape(np.prod(tensor.shape) // size, -1)


def of_values(change):
    """Damage that is done to the values, which are then packed soundly."""

    def damage(tensor, chance):
        values = change(np.array(tensor, np.float32), chance).astype(np.float32)
        return values if tensor.type == "F32" else q8codec.encode(values, type=tensor.type)

    return damage


def of_blocks(change):
    def damage(tensor, chance):
        blocks = blocks_of(tensor)
        change(blocks, chance.integers(len(blocks) - 1), chance)
        return blocks

    return damage


def flip_a_bit(blocks, at, chance):
    blocks[at, chance.integers(blocks.shape[1])] ^= 1 << chance.integers(8)


def flip_the_first_bit(blocks, at, _):
    """In most types it is the last place of the block's scale."""
    blocks[at, 0] ^= 1


def zero_a_block(blocks, at, _):
    blocks[at] = 0


def swap_two_blocks(blocks, at, _):
    blocks[[at, at + 1]] = blocks[[at + 1, at]]


def overwrite_some_bytes(blocks, at, chance):
    start = chance.integers(blocks.shape[1] - 8)
    blocks[at, start : start + 8] = chance.integers(256, size=8)


def scale_a_row(values, chance):
    values[chance.integers(len(values))] *= 0.5
    return values


DAMAGE = {
    "a block of zeros": of_blocks(zero_a_block),
    "two blocks swapped": of_blocks(swap_two_blocks),
    "eight bytes of junk": of_blocks(overwrite_some_bytes),
    "rows out of order": of_values(lambda values, _: np.roll(values, 1, axis=0)),
    "a row halved": of_values(scale_a_row),
    "all 3% smaller": of_values(lambda values, _: values * 0.97),
    "fine-tuned": of_values(lambda values, chance: values + chance.normal(0, 0.002, values.shape)),
    "a bit flipped": of_blocks(flip_a_bit),
    "the first bit flipped": of_blocks(flip_the_first_bit),
}


def damaged(sound, kind, seed):
    chance, data = np.random.default_rng(seed), bytearray(sound.read_bytes())
    with q8codec.open_gguf(sound) as model:
        tensor = model.tensors[chance.choice(list(model.tensors))]
        start, new = data.index(blocks_of(tensor).tobytes()), DAMAGE[kind](tensor, chance).tobytes()
    data[start : start + len(new)] = new
    sound.with_name("damaged.gguf").write_bytes(data)
    return sound.with_name("damaged.gguf")


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0", "q4_k_m"])
def test_only_a_flipped_bit_gets_through_and_not_if_exactness_is_required(
    wide_llama, tmp_path, dtype
):
    sound = Path(q8codec.convert_model(wide_llama, tmp_path / "m.gguf", dtype=dtype).outputs[0])
    changes = sampled([(kind, seed) for kind in DAMAGE for seed in range(25)], random.Random(0), 40)
    through = sweep(sound, wide_llama, changes, lambda change: damaged(sound, *change))
    assert {kind for kind, _ in through} <= {"a bit flipped", "the first bit flipped"}
    for change in through:
        assert not q8codec.verify_model(damaged(sound, *change), wide_llama, require_exact=True)


@pytest.mark.parametrize("kind", ENCODED_FORMATS)
def test_a_change_before_quantizing_gets_through_only_if_it_adds_almost_no_error(tmp_path, kind):
    """benchmarks/verdicts.py does the same on real weights, with llama.cpp's quantizers."""
    x = (0.02 * np.random.default_rng(0).standard_t(5, (32, 512))).astype(np.float32)
    given = {"type": kind, "importance": np.ones(512) if needs_importances(kind) else None}
    made = {
        f"{name} {amount}": q8codec.encode(changed(x, name, amount), **given)
        for name, (_, amounts) in CHANGES.items()
        for amount in amounts
    }
    source, model, imatrix = (tmp_path / name for name in ("source", "model", "imatrix"))
    q8codec.write_gguf(source, dict.fromkeys(made, x))
    q8codec.write_gguf(model, made)
    write_imatrix(imatrix, dict.fromkeys(made, np.ones(512)))
    report = q8codec.verify_model(model, source, imatrix=imatrix)
    sound = q8codec.check(x, q8codec.encode(x, **given), **given).rmse
    through = [tensor for tensor in report.tensors if tensor.status != "failed"]
    assert len(through) < len(made) / 2
    assert [tensor.name for tensor in through if tensor.error.rmse > 1.01 * sound] == []

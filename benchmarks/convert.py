"""`q8 convert` beside llama.cpp's converter, as whole processes. It needs PyTorch for the peer.

PYTHONPATH=scripts:tests/helpers python benchmarks/convert.py
"""

import shutil
import sys

import numpy as np
from safetensors.numpy import save_file

import llama_cpp
import smollm
import tokenizer_folders
from checkpoints import configure
from gguf_contents import tensors_of
from harness import Q8, duration, heading, process, race, race_processes, row, scratch, versus
from q8codec.convert.description import read_description
from q8codec.storage.locating import locate

CONVERTER = [sys.executable, llama_cpp.installed("newer/convert_hf_to_gguf.py")]
LAYERS, EMBEDDING = 30, "model.embed_tokens.weight"


def stacked(folder, repeat, vocabulary=None):
    """SmolLM2-135M with its layers repeated and, if one is named, another family's tokenizer."""
    folder.mkdir()
    weights, size = smollm.weights(), 49_152
    for path in smollm.folder().glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    if vocabulary:
        (folder / "special_tokens_map.json").unlink()
        tokenizer_folders.rebuild(vocabulary, folder)
        shutil.copyfile(smollm.folder() / "config.json", folder / "config.json")
        size = 262_144
        weights[EMBEDDING] = np.resize(weights[EMBEDDING], (size, weights[EMBEDDING].shape[1]))
    for name in [name for name in weights if ".layers." in name]:
        _, _, layer, rest = name.split(".", 3)
        for copy in range(1, repeat):
            weights[f"model.layers.{int(layer) + copy * LAYERS}.{rest}"] = weights[name]
    save_file(weights, folder / "model.safetensors")
    configure(folder, {"num_hidden_layers": LAYERS * repeat, "vocab_size": size})
    return folder


def beside_the_converter(label, source, out, rounds):
    theirs = out.with_name("theirs.gguf")
    peer = [*CONVERTER, source, "--outtype", "q8_0", "--outfile", theirs]
    ((other, its_memory),) = race_processes(peer, outputs=[theirs], rounds=rounds)
    process(Q8, "convert", source, out, "--force")
    found, expected = tensors_of(out), tensors_of(theirs)
    assert found.keys() == expected.keys()
    assert all(np.array_equal(found[name][1], expected[name][1]) for name in found)

    commands = ([Q8, command, source, out] for command in ("convert", "quantize"))
    (time, memory), (quantizing, _) = race_processes(*commands, outputs=[out], rounds=3)
    (tokenizer,) = race(
        lambda: read_description(locate(source).folder, str(source)).tokenizer, rounds=3
    )
    memories = f"{memory:,.0f} against {its_memory:,.0f}"
    versus(f"convert, {label}", time, "convert_hf_to_gguf.py", other, memories)
    versus(f"convert, {label}", time, "q8 quantize + the tokenizer", quantizing + tokenizer, "")


with scratch() as root:
    out = root / "out.gguf"
    heading("Work", "q8codec", "Peer", "Peer's time", "Speed-up", "Peak MiB")
    for label, repeat, rounds in [("270 MB", 1, 3), ("2.2 GB", 10, 2)]:
        beside_the_converter(label, stacked(root / "model", repeat), out, rounds)
        shutil.rmtree(root / "model")
    command = [Q8, "convert", stacked(root / "model", 10, "gemma-4"), out]
    ((time, memory),) = race_processes(command, outputs=[out], rounds=2)
    row("convert, 2.4 GB with 262,144 tokens", duration(time), "", "", "", f"{memory:,.0f}")

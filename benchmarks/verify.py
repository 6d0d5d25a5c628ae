"""`q8 verify` and `q8 diff` as processes.

Verifying against a source stands beside our quantizing to the same types, and its target is 1.3
times that or less. The rest stands beside reading the same bytes plus start-up, and the target for
diff is 1.5 times that or less. All should stay under 200 MiB.
"""

import shutil

import numpy as np

import llama_cpp
import smollm
from harness import Q8, duration, heading, process, race_processes, row, scratch, weights
from q8codec import convert_model, diff_models, open_gguf, quantize_model, verify_model, write_gguf

REPEATS = 10


def stacked(path):
    """The model with its layers repeated, which spares llama.cpp quantizing a large one."""
    dest = path.with_stem(f"large-{path.stem}")
    with open_gguf(path) as model:
        key = f"{model.metadata['general.architecture']}.block_count"
        layers, tensors = model.metadata[key], dict(model.tensors)
        for copy in range(1, REPEATS):
            for name, tensor in model.tensors.items():
                if name.startswith("blk."):
                    _, layer, rest = name.split(".", 2)
                    tensors[f"blk.{int(layer) + copy * layers}.{rest}"] = tensor
        write_gguf(dest, tensors, {**model.metadata, key: np.uint32(layers * REPEATS)})
    return dest


def quantized(bf16):
    """The source, its Q8_0 and Q4_K_M, and the Q4_K_M of a llama.cpp that fuses."""
    q8, q4, fused = (bf16.with_stem(f"{bf16.stem}-{name}") for name in ("q8", "q4", "fused"))
    quantize_model(bf16, q8)
    quantize_model(bf16, q4, type="Q4_K_M")
    llama_cpp.run("llama-quantize", bf16, fused, "Q4_K_M", build="native")
    return bf16, q8, q4, fused


def beside_quantizing(label, bf16, q8, q4, fused):
    out = bf16.with_stem("out")
    for work, model, options in [
        ("Q8_0", q8, ["--require-exact"]),
        ("Q4_K_M", q4, ["--require-exact"]),
        ("a fused build's Q4_K_M", fused, []),
    ]:
        (time, memory), (limit, _) = race_processes(
            [Q8, "verify", model, "--source", bf16, *options],
            [Q8, "quantize", bf16, out, "--like", model],
            outputs=[out],
            rounds=3,
        )
        ratio = f"{time / limit:.2f}x"
        row(f"verify {work}, {label}", duration(time), duration(limit), ratio, f"{memory:.0f}")


def beside_reading(label, bf16, q8, q4, start_up):
    copy = shutil.copyfile(bf16, bf16.with_stem("copy"))
    verified, compared = verify_model(q4, bf16), diff_models(bf16, q4)
    worst = min(tensor.error.snr_db for tensor in verified.tensors if tensor.error)
    assert abs(compared.tensors[0].error.snr_db - worst) < 1e-3
    for work, command, status in [
        ("diff, BF16 and its copy", ["diff", bf16, copy], 0),
        ("diff, BF16 and Q8_0", ["diff", bf16, q8], 1),
        ("diff, BF16 and Q4_K_M", ["diff", bf16, q4], 1),
        ("diff, Q8_0 and Q4_K_M", ["diff", q8, q4], 1),
        ("verify Q8_0 --source", ["verify", q8, "--source", bf16], 0),
        ("verify Q4_K_M", ["verify", q4], 0),
    ]:
        read = ["cat", *(word for word in command if not isinstance(word, str))]
        runs = [(process(Q8, *command, status=status), process(*read)) for _ in range(3)]
        time, limit = min(t for (t, _), _ in runs), min(t for _, (t, _) in runs) + start_up
        memory, ratio = max(m for (_, m), _ in runs), f"{time / limit:.2f}x"
        row(f"{work}, {label}", duration(time), duration(limit), ratio, f"{memory:.0f}")


with scratch() as folder:
    write_gguf(tiny := folder / "tiny.gguf", {"a.weight": weights(2, 32)})
    ((start_up, _),) = race_processes([Q8, "quantize", tiny, folder / "out.gguf", "--force"])
    smollm.write_gguf(folder / "smollm.gguf", "bf16")
    small = quantized(folder / "smollm.gguf")
    large = [stacked(path) for path in small]
    heading("Work", "q8codec", "Reading + start-up", "Times as long", "Peak MiB")
    beside_reading("270 MB", *small[:3], start_up)
    beside_reading("2.2 GB", *large[:3], start_up)

    heading("Work", "q8codec", "Quantizing", "Times as long", "Peak MiB")
    beside_quantizing("270 MB", *small)
    beside_quantizing("2.2 GB", *large)
    for path in large:
        path.unlink()
    # Most of SmolLM2's rows are too short for K-quants, and none of GPT-2's are.
    convert_model("hf://openai-community/gpt2", folder / "gpt2.gguf", dtype="bf16")
    beside_quantizing("GPT-2 stacked", *map(stacked, quantized(folder / "gpt2.gguf")))

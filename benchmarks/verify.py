"""`q8 diff` and `q8 verify` as processes, beside reading the same bytes plus start-up.

The targets for diff are 1.5 times that or less, and under 200 MiB.
"""

import shutil

import llama_cpp
import smollm
from harness import Q8, duration, heading, process, race_processes, row, scratch, weights
from q8codec import diff_models, open_gguf, quantize_model, verify_model, write_gguf

REPEATS = 10


def stacked(path):
    """The model with its layers repeated, which spares quantizing a large one."""
    dest = path.with_stem(f"large-{path.stem}")
    with open_gguf(path) as model:
        layers, tensors = model.metadata["llama.block_count"], dict(model.tensors)
        for copy in range(1, REPEATS):
            for name, tensor in model.tensors.items():
                if name.startswith("blk."):
                    _, layer, rest = name.split(".", 2)
                    tensors[f"blk.{int(layer) + copy * layers}.{rest}"] = tensor
        write_gguf(dest, tensors, model.metadata)
    return dest


def measure(label, bf16, q8, q4, start_up):
    copy = shutil.copyfile(bf16, bf16.with_stem("copy"))
    verified, compared = verify_model(q4, bf16), diff_models(bf16, q4)
    worst = min(tensor.error.snr_db for tensor in verified.tensors if tensor.error)
    assert verified.ok
    assert abs(compared.tensors[0].error.snr_db - worst) < 1e-3
    for work, command, status in [
        ("diff, BF16 and its copy", ["diff", bf16, copy], 0),
        ("diff, BF16 and Q8_0", ["diff", bf16, q8], 1),
        ("diff, BF16 and Q4_K_M", ["diff", bf16, q4], 1),
        ("diff, Q8_0 and Q4_K_M", ["diff", q8, q4], 1),
        ("verify Q8_0 --source", ["verify", q8, "--source", bf16], 0),
        ("verify Q4_K_M --source", ["verify", q4, "--source", bf16], 0),
        ("verify Q4_K_M", ["verify", q4], 0),
    ]:
        read = ["cat", *(word for word in command if not isinstance(word, str))]
        runs = [(process(Q8, *command, status=status), process(*read)) for _ in range(3)]
        time, limit = min(t for (t, _), _ in runs), min(t for _, (t, _) in runs) + start_up
        memory = max(m for (_, m), _ in runs)
        row(
            f"{work}, {label}",
            duration(time),
            duration(limit),
            f"{time / limit:.2f}x",
            f"{memory:.0f}",
        )


with scratch() as folder:
    write_gguf(tiny := folder / "tiny.gguf", {"a.weight": weights(2, 32)})
    ((start_up, _),) = race_processes([Q8, "quantize", tiny, folder / "out.gguf", "--force"])
    models = bf16, q8, q4 = [folder / f"{name}.gguf" for name in ("bf16", "q8", "q4")]
    smollm.write_gguf(bf16, "bf16")
    quantize_model(bf16, q8)
    llama_cpp.run("llama-quantize", bf16, q4, "Q4_K_M")
    heading("Work", "q8codec", "Reading + start-up", "Times as long", "Peak MiB")
    measure("270 MB", *models, start_up)
    measure("2.2 GB", *map(stacked, models), start_up)

"""Three types in one run beside a run for each, and one verify beside three."""

import filecmp

from huggingface_hub import snapshot_download

import smollm
from harness import Q8, heading, race_processes, scratch, versus

TYPES = ["Q8_0", "Q6_K", "Q4_K_M"]


def compare(label, checkpoint, folder):
    together, alone = ([folder / f"{way}-{kind}.gguf" for kind in TYPES] for way in ("all", "one"))
    at_once = Q8, "convert", checkpoint, folder / "all-{FTYPE}.gguf", "--dtype", ",".join(TYPES)
    ((time, memory),) = race_processes(at_once, outputs=together, rounds=3)
    apart = 0
    for kind, path in zip(TYPES, alone, strict=True):
        command = Q8, "convert", checkpoint, path, "--dtype", kind
        apart += race_processes(command, outputs=[path], rounds=3)[0][0]
    assert all(filecmp.cmp(*pair, shallow=False) for pair in zip(together, alone, strict=True))
    versus(f"convert {label}", time, "three runs", apart, f"{memory:.0f}")

    groups = [together, *([path] for path in alone)]
    commands = [(Q8, "verify", *files, "--source", checkpoint) for files in groups]
    (time, memory), *others = race_processes(*commands, rounds=2)
    versus(f"verify {label}", time, "three runs", sum(t for t, _ in others), f"{memory:.0f}")


heading("Work", "q8codec", "Beside", "Its time", "Speed-up", "Peak MiB")
files = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
large = snapshot_download("HuggingFaceTB/SmolLM2-1.7B-Instruct", allow_patterns=files)
for label, checkpoint in [("135M", smollm.folder()), ("1.7B", large)]:
    with scratch() as folder:
        compare(label, checkpoint, folder)

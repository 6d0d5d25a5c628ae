"""Merging an adapter of rank 16 on all the linear layers of SmolLM2-1.7B, as whole processes.

PYTHONPATH=scripts:tests/helpers python benchmarks/adapters.py [--without-peer]

The peer needs PyTorch and PEFT, 5 GB of memory and 6 GB of disk.
"""

import json
import sys

import numpy as np
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.numpy import save_file

import llama_cpp
import q8codec
from harness import Q8, heading, process, race_processes, scratch, versus

MODEL, RANK = "HuggingFaceTB/SmolLM2-1.7B-Instruct", 16
CONVERTER = [sys.executable, llama_cpp.installed("newer/convert_hf_to_gguf.py")]
# In the base's own BF16, which is PEFT's quickest way. q8codec merges in float32.
MERGE = """
import sys, peft, transformers
base, adapter, merged = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="auto")
peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(merged)
transformers.AutoTokenizer.from_pretrained(base).save_pretrained(merged)
"""


def write_adapter(base, folder):
    generator, factors, modules = np.random.default_rng(0), {}, set()
    with safe_open(f"{base}/model.safetensors", "np") as weights:
        for name in filter(lambda name: name.endswith("_proj.weight"), weights.keys()):
            rows, columns = weights.get_slice(name).get_shape()
            modules.add(name.split(".")[-2])
            for side, shape in {"A": (RANK, columns), "B": (rows, RANK)}.items():
                key = "base_model.model." + name.replace(".weight", f".lora_{side}.weight")
                factors[key] = generator.standard_normal(shape, np.float32) / 16
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "base_model_name_or_path": base, "task_type": "CAUSAL_LM"}
    config |= {"r": RANK, "lora_alpha": 2 * RANK, "target_modules": sorted(modules)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


with scratch() as root:
    base = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    adapter, out = write_adapter(base, root / "adapter"), root / "out.gguf"
    commands = ([Q8, "convert", source, out] for source in (base, adapter))
    (plain, plain_memory), (time, memory) = race_processes(*commands, outputs=[out], rounds=3)
    assert q8codec.verify_model(out, adapter).exact

    work = "convert with an adapter"
    heading("Work", "q8codec", "Peer", "Peer's time", "Speed-up", "Peak MiB")
    versus(
        work, time, "q8 convert of the base", plain, f"{memory:,.0f} against {plain_memory:,.0f}"
    )
    if "--without-peer" not in sys.argv:
        merged, theirs = root / "merged", root / "theirs.gguf"
        times, memories = zip(
            process(sys.executable, "-c", MERGE, base, adapter, merged),
            process(*CONVERTER, merged, "--outtype", "q8_0", "--outfile", theirs),
            strict=True,
        )
        # The peer rounds to BF16 first, so some codes differ by one. Without the adapter, most do.
        assert min(each.error.snr_db for each in q8codec.diff_models(theirs, out).tensors) > 40
        peer = "PEFT's merge + convert_hf_to_gguf.py"
        versus(work, time, peer, sum(times), f"{memory:,.0f} against {max(memories):,.0f}")

"""Adapters written by hand, in PEFT's layout, for tests that have no PyTorch."""

import json

from safetensors.numpy import save_file

from support import normal

PREFIX = "base_model.model."
QUERY, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"
RANK, ALPHA = 4, 6


def factors(module, rows=64, columns=64, rank=RANK, seed=0):
    return {
        f"{module}.lora_A.weight": normal(rank, columns, seed=seed + 1) / 8,
        f"{module}.lora_B.weight": normal(rows, rank, seed=seed + 2) / 8,
    }


def usual_factors():
    return factors(QUERY) | factors(DOWN, seed=2)


def write_adapter(folder, base, tensors=None, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = usual_factors() if tensors is None else tensors
    save_file({PREFIX + n: v for n, v in tensors.items()}, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "peft_version": "0.22.0",
        "base_model_name_or_path": str(base),
        "r": RANK,
        "lora_alpha": ALPHA,
        "target_modules": sorted({n.split(".lora_")[0].split(".")[-1] for n in tensors}),
    }
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    return folder

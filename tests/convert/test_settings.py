"""No setting that transformers knows can slip by: we read it, require it or know it is harmless.

These tests ask transformers itself, so a setting that a new version adds fails here.
"""

import dataclasses
import json
import re
from contextlib import contextmanager, suppress
from itertools import filterfalse
from unittest import mock

import numpy as np
import pytest

import llama_runtime
import seeded_models
from checkpoints import REMOVE
from family_goldens import GOLDENS, small_case
from q8codec import Q8Error, convert_model, open_gguf
from q8codec.convert.config import Config
from tokenizer_folders import write_json

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("default")]
# A second case of a family adds no setting, unless it is the one with vision or experts.
each_model = pytest.mark.parametrize("name", [name for name in GOLDENS if name != "llama-3"])
TOKENS = np.random.default_rng(0).integers(3, 300, 24).tolist()
FULL = "full_attention"

# Settings that change no result of the text model: the reason, and a regular expression.
HARMLESS = {
    "for training": r".*(dropout|pdrop)(_prob)?|init(ializer)?_.*|gradient_checkpointing|router_.*",
    "how it is computed or loaded": (
        r"dtype|chunk_size_feed_forward|fusion_config|pretraining_tp|reorder_and_upcast_attn"
        r"|use_cache|gguf_file|transformers_version"
    ),
    "what a call returns": r"output_.*|return_dict",
    "for classifiers, which are refused": r"id2label|label2id|problem_type|summary_.*",
    "for vision and audio": r"(vision|audio|image|video|mm|[be]o[ia])_.*|text_config",
    "for models with an encoder too": r"is_encoder_decoder|decoder|generator|text_encoder",
    "for the tokenizer's keys": r"(bos|eos|pad)_token_id",
    "for the draft layer, which transformers does not run": r"mtp_.*",
    "only validated": r"mlp_layer_types|num_heads|n_ctx",
    "fixed by a tensor's shape": r"vocab_size_per_layer_input",
    "read when the weights are found": r"quantization_config|transformers_weights",
}
# The code that builds generate()'s cache asks any config for these. Unless the family's class has
# them as fields, its layers do not.
FOR_THE_CACHE = {
    "attention_chunk_size", "kv_sharing_modes", "layer_types", "number_of_conv_states",
    "rope_parameters", "sliding_window",
}  # fmt: skip
LINEAR = {"rope_type": "linear", "factor": 4.0}
SMALL_BASE = {"rope_type": "default", "rope_theta": 50.0}
# Settings in the wrong place, from another family, or from another version of transformers.
STRAYS = [
    {"sliding_window": 4},
    {
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 0,
        "layer_types": REMOVE,
    },
    {"sliding_window_pattern": 2, "layer_types": REMOVE},
    {"full_attention_interval": 2, "layer_types": REMOVE},
    {"final_logit_softcapping": 1.0},
    {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 32},
    {"is_causal": True},
    {"is_causal": False},
    {"rope_theta": 50.0, "rope_parameters": REMOVE},
    {"rope_local_base_freq": 50.0, "rope_parameters": REMOVE},
    {"partial_rotary_factor": 0.5},
    {"original_max_position_embeddings": 16},
    {"rope_scaling": LINEAR},
    {"rope_scaling": {"type": "linear", "factor": 4.0}},
    {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "truncate": None}},
    {"rope_parameters": SMALL_BASE, "rope_scaling": REMOVE},
    {"rope_parameters": {FULL: SMALL_BASE}, "rope_scaling": REMOVE},
]


def is_harmless(key):
    return any(re.fullmatch(pattern, key) for pattern in HARMLESS.values())


def changed(settings, changes):
    return {key: value for key, value in (settings | changes).items() if value is not REMOVE}


def variants(whole):
    """config.json with each setting left out, null or negated, and with each stray."""
    text = whole.get("text_config", whole)
    changes = list(STRAYS)
    for key in text.keys() - {"architectures", "model_type"}:
        if not is_harmless(key):
            changes += [{key: REMOVE}, {key: None}]
            changes += [{key: not text[key]}] * isinstance(text[key], bool)
    for change in changes:
        if text is whole:
            yield change, changed(whole, change)
            continue
        yield change, whole | {"text_config": changed(text, change)}
        if change in STRAYS:
            without = changed(text, dict.fromkeys(change, REMOVE))
            yield {"outside": change}, changed(whole, change) | {"text_config": without}


def accepted_variants(folder, dest):
    """Converts each variant that is not refused, and gives its change."""
    for change, config in variants(json.loads((folder / "config.json").read_bytes())):
        write_json(folder / "config.json", config)
        with suppress(Q8Error):
            convert_model(folder, dest, dtype="f32", force=True)
            yield change


@contextmanager
def recording(owner, method):
    """Gives a list of the objects that the method is called on, each with its first argument."""
    calls, original = [], getattr(owner, method)

    def record(self, key):
        calls.append((self, key))
        return original(self, key)

    with mock.patch.object(owner, method, record):
        yield calls


def settings_of_transformers(folder, pooling):
    """The fields of the configuration classes, and whatever else the code asks them for."""
    from transformers import AutoConfig, PreTrainedConfig

    whole = AutoConfig.from_pretrained(folder)
    classes = {type(whole), type(whole.get_text_config())}
    with recording(PreTrainedConfig, "__getattribute__") as calls:
        seeded_models.run_in_transformers(folder, TOKENS, pooling)
    asked = {key for config, key in calls if type(config) in classes}
    fields = {field.name for kind in classes for field in dataclasses.fields(kind)}
    others = {key for key in asked if not any(hasattr(kind, key) for kind in classes)}
    return {key for key in fields | (others - FOR_THE_CACHE) if not key.startswith("_")}


def require_small(folder):
    """Without its sizes, transformers would fill the memory with a model of the default size."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder).get_text_config()
    if (config.hidden_size, config.vocab_size) != (64, seeded_models.VOCABULARY):
        pytest.fail(f"transformers reads other sizes from {folder / 'config.json'}")


@each_model
def test_each_setting_is_read_or_required_or_harmless(name, tmp_path):
    case = small_case(name)
    folder = seeded_models.save(case, tmp_path / name)
    theirs = settings_of_transformers(folder, case.pooling)
    assert "vocab_size" in theirs
    with recording(Config, "get") as calls:  # some are read only if another calls for them
        assert list(accepted_variants(folder, tmp_path / "out.gguf"))
    assert sorted(filterfalse(is_harmless, theirs - {key for _, key in calls})) == []


@pytest.mark.llama
@each_model
def test_an_odd_config_gives_transformers_model_or_is_refused(name, tmp_path):
    case, dest, errors = small_case(name), tmp_path / "out.gguf", {}
    folder = seeded_models.save(case, tmp_path / name)
    for change in accepted_variants(folder, dest):
        with open_gguf(dest) as file:  # a sliding window may have cut the context short
            context = file.metadata[f"{file.metadata['general.architecture']}.context_length"]
        tokens = TOKENS[:context]
        with llama_runtime.Model(dest, build="b9222") as model:
            found = model.embeddings(tokens) if case.pooling else model.logits(tokens)
        with suppress(Exception):  # where transformers has no model, there is none to differ from
            require_small(folder)
            expected = seeded_models.run_in_transformers(folder, tokens, case.pooling)
            errors[str(change)] = seeded_models.relative_error(found, expected)
    assert len(errors) >= 10
    assert {change: error for change, error in errors.items() if not error < 3e-3} == {}

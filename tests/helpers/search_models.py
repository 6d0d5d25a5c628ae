"""Small embedders and rerankers with Sentence Transformers' files, for tests to change."""

import json

from seeded_models import ANSWERS
from tokenizer_folders import write_json

TEXT, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
POOLING, SCORE = "1_Pooling/config.json", "1_LogitScore/config.json"
CHAT = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
PAIRS = (
    "{% set said = namespace(system='judge') %}{% for m in messages %}"
    "{% if m.role == 'system' %}{% set said.system = m.content %}{% endif %}"
    "{% if m.role == 'query' %}{{ said.system }}\nQ: {{ m.content }}{% endif %}"
    "{% if m.role == 'document' %} D: {{ m.content }}\nA:{% endif %}{% endfor %}"
)


def add(folder, name, settings):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    write_json(path, (json.loads(path.read_bytes()) if path.exists() else {}) | settings)


def chain(folder, *kinds, package="sentence_transformers.models"):
    paths = ["", *(f"{number}_{kind}" for number, kind in enumerate(kinds[1:], start=1))]
    modules = [
        {"name": kind, "type": f"{package}.{kind}", "path": path}
        for kind, path in zip(kinds, paths, strict=True)
    ]
    write_json(folder / "modules.json", modules)


def calls(output="last_hidden_state", name="token_embeddings", **message):
    """The Transformer module's settings for a model that takes messages, if any are given."""
    call = {"method": "forward", "method_output_name": output}
    modalities = {"text": call} | ({"message": call | message} if message else {})
    return {"modality_config": modalities, "module_output_name": name}


def answer_ids(folder):
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    return [next(token["id"] for token in added if token["content"] == word) for word in ANSWERS]


def unnamed(folder):
    """A Qwen3-Reranker that nothing shows to be one."""
    add(folder, "config.json", {"_name_or_path": ""})
    return folder.rename(folder.with_name("model"))


def with_logit_score(folder, template=PAIRS):
    yes, no = answer_ids(folder)
    chain(folder, "Transformer", "LogitScore")
    add(folder, SCORE, {"true_token_id": yes, "false_token_id": no})
    task = {"transformer_task": "text-generation"}
    add(folder, TEXT, task | calls("logits", "causal_logits", format="flat"))
    (folder / "chat_template.jinja").write_text(template)
    return folder

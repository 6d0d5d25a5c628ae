"""Embedders and rerankers in llama-server, beside Sentence Transformers."""

import ast
import inspect
import json
import os
import re
import shlex
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest

import seeded_models
from family_goldens import small_case
from llama_cpp import installed
from llama_server import free_port, serving
from q8codec import FileError, convert_model, verify_model
from q8codec.convert.embedders_rerankers import settings
from search_models import CHAT, MODEL, PAIRS, TEXT, add, calls, unnamed
from support import Q8, ROOT, examples, python
from tokenizer_folders import tiny

pytestmark = [pytest.mark.llama, pytest.mark.torch, pytest.mark.filterwarnings("default")]
QUERY, DOCUMENTS = "hello world", ["hello", "a cat sat on the mat", "hello hello well", "zebra"]
SCRIPTS = [
    "In 1889, the Eiffel Tower wasn't yet loved.",
    "Die Straßenbahn fährt über die Brücke.",
    "Для хлеба нужны мука, вода и соль.",
    "Η θάλασσα είναι ήρεμη σήμερα.",  # noqa: RUF001
    "明日は東京で雨が降るでしょう。",
    "北京是中国的首都。",
    "서울은 한국의 수도입니다.",
    "القاهرة هي عاصمة مصر.",
    "भारत एक विशाल देश है।",
    "กรุงเทพเป็นเมืองหลวงของประเทศไทย",
]


def saved(name, folder, **changes):
    case = small_case(name)
    folder = seeded_models.save(case._replace(settings=case.settings | changes), folder / name)
    # Otherwise transformers would rebuild the toy tokenizer as the family's own.
    add(folder, "tokenizer_config.json", {"tokenizer_class": "TokenizersBackend"})
    add(folder, "tokenizer_config.json", {"pad_token": "hello"} if "qwen" in name else {})
    if (folder / "modules.json").exists():
        modules = json.loads((folder / "modules.json").read_bytes())
        named = [module | {"name": str(number)} for number, module in enumerate(modules)]
        (folder / "modules.json").write_text(json.dumps(named))
        add(folder, "1_Pooling/config.json", {"word_embedding_dimension": 64})
    return folder


def embedder(folder, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), model_kwargs={"dtype": "float32"}, **options)


def cross_encoder(folder, **options):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder), model_kwargs={"dtype": "float32"}, **options)


def cosines(found, expected):
    found, expected = np.array(found), np.array(expected)
    return (
        (found * expected).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(expected, axis=1)
    )


def embed(post, inputs):
    return [row["embedding"] for row in post("/v1/embeddings", input=inputs)["data"]]


def scores(folder):
    convert_model(folder, folder.parent / "out.gguf", dtype="f32", force=True)
    with serving("--model", folder.parent / "out.gguf", "--reranking") as post:
        results = post("/rerank", query=QUERY, documents=DOCUMENTS)["results"]
    return np.array([r["relevance_score"] for r in sorted(results, key=lambda r: r["index"])])


def assert_same_scores(found, expected):
    """The error is small beside the differences between documents."""
    assert np.abs(found - expected).max() < 0.02 * np.ptp(expected)


def test_every_setting_of_sentence_transformers_is_known(tmp_path):
    from sentence_transformers.base.modules import Dense, Normalize, Transformer
    from sentence_transformers.cross_encoder.modules import LogitScore
    from sentence_transformers.sentence_transformer.modules import Dropout, Pooling, pooling

    assert settings.POOLING_FLAGS == pooling._LEGACY_POOLING_MODE_KWARGS
    # A module's file holds the arguments of its class, some of them under their older names.
    older = {
        Transformer: {"model_args", "tokenizer_args", "config_args", "cache_dir"},
        Pooling: settings.POOLING_FLAGS.keys(),
    }
    theirs = {
        kind.__name__: {
            *inspect.signature(kind).parameters,
            *kind.config_keys,
            *kind.config_key_renames,
            *older.get(kind, ()),
        }
        - {"model_name_or_path"}
        for kind in (Transformer, Pooling, Dense, Normalize, Dropout, LogitScore)
    }
    assert {kind: rules.known() for kind, rules in settings.MODULES.items()} == theirs

    models = [
        embedder(saved("bert", tmp_path), truncate_dim=8),
        cross_encoder(saved("xlm-roberta-reranker", tmp_path)),
    ]
    written = {key for model in models for key in model._get_model_config()}
    sources = "".join(
        inspect.getsource(method)
        for model in models
        for kind in type(model).__mro__
        for name, method in vars(kind).items()
        if name in ("_parse_model_config", "_load_config_modules")
    )
    read = set(re.findall(r'model_config(?:\.get\(|\[)"(\w+)"', sources))
    assert settings.MODEL.known() == written | read


@pytest.mark.parametrize("takes_messages", [False, True])
def test_following_the_notes_gives_sentence_transformers_vectors(tmp_path, takes_messages):
    source, folder = saved("bert", tmp_path), tmp_path / "saved"
    add(source, MODEL, {"prompts": {"a": "find it "}, "default_prompt_name": "a"})
    if takes_messages:
        (source / "chat_template.jinja").write_text(CHAT)
        add(source, TEXT, calls(format="flat"))
    model = embedder(source, truncate_dim=24)
    model.max_seq_length = 100 if takes_messages else 12
    model.save(str(folder), create_model_card=False)
    notes = "\n".join(convert_model(folder, tmp_path / "out.gguf", dtype="f32").notes)

    def noted(pattern):
        return ast.literal_eval(re.search(pattern, notes)[1])

    pattern = noted("{text} in ('.*')") if takes_messages else noted("put ('.*') before") + "{text}"
    most, size = noted(r"to (\d+) tokens"), noted(r"first (\d+) values")
    with serving("--model", tmp_path / "out.gguf", "--embeddings") as post:
        texts = [pattern.replace("{text}", text) for text in DOCUMENTS]
        add_special = "/tokenize" not in notes
        whole = [post("/tokenize", content=t, add_special=add_special)["tokens"] for t in texts]
        found = embed(post, [ids[:-1][: most - 1] + ids[-1:] for ids in whole])
        careless = embed(post, DOCUMENTS)
    expected = embedder(folder).encode(DOCUMENTS)
    assert cosines(np.array(found)[:, :size], expected).min() > 0.99999
    assert cosines(np.array(careless)[:, :size], expected).min() < 0.999


@pytest.mark.parametrize("is_embedding_gemma", [True, False])
def test_gemma_as_sentence_transformers_saves_it(tmp_path, is_embedding_gemma):
    from sentence_transformers.sentence_transformer.modules import Dense

    source = saved("gemma3-embedding", tmp_path, use_bidirectional_attention=is_embedding_gemma)
    config = (source / "config.json").read_bytes()
    (source / "tokenizer.model").unlink()
    tiny("never", source, tokenizer_class="TokenizersBackend", pad_token="<unk>")
    (source / "config.json").write_bytes(config)
    model = embedder(source)
    kept = [module for module in model if is_embedding_gemma or not isinstance(module, Dense)]
    model = type(model)(modules=kept)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    convert_model(tmp_path / "saved", tmp_path / "out.gguf", dtype="f32")
    with serving("--model", tmp_path / "out.gguf", "--embeddings") as post:
        assert cosines(embed(post, DOCUMENTS), model.encode(DOCUMENTS)).min() > 0.9999


def test_a_classifiers_score_is_its_logit(tmp_path):
    folder = saved("xlm-roberta-reranker", tmp_path)
    model = cross_encoder(folder)
    expected = model.predict([(QUERY, document) for document in DOCUMENTS])
    model.save_pretrained(str(tmp_path / "saved"), create_model_card=False)
    for source in (folder, tmp_path / "saved"):
        assert_same_scores(1 / (1 + np.exp(-scores(source))), expected)


def test_qwen3_reranker_as_sentence_transformers_saves_it(tmp_path):
    source = unnamed(saved("qwen3-reranker", tmp_path))
    (source / "chat_template.jinja").write_text(PAIRS)
    model = cross_encoder(source, prompts={"a": "is it so"}, default_prompt_name="a")
    model.save_pretrained(str(tmp_path / "saved"), create_model_card=False)
    assert (tmp_path / "saved/1_LogitScore").exists()
    expected = model.predict([(QUERY, document) for document in DOCUMENTS])  # with a sigmoid
    assert_same_scores(scores(tmp_path / "saved"), expected)


def test_qwen3_reranker_without_modules_gets_the_prompt_of_llama_cpps_converter(tmp_path):
    from transformers import AutoTokenizer

    tree = ast.parse(installed("newer/conversion/qwen.py").read_text("utf-8"))
    texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    (prompt,) = (text for text in texts if "<Query>: {query}" in str(text))
    folder = saved("qwen3-reranker", tmp_path, max_position_embeddings=512)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    pairs = [tokenizer(prompt.format(query=QUERY, document=text)).input_ids for text in DOCUMENTS]
    expected = [seeded_models.run_in_transformers(folder, ids, "rank")[0] for ids in pairs]
    assert_same_scores(scores(folder), np.array(expected))


def test_the_step_that_is_given_for_a_pickle_works(tmp_path):
    import torch
    import transformers
    from safetensors.torch import load_file

    folder = saved("xlm-roberta-reranker", tmp_path)
    convert_model(folder, tmp_path / "before.gguf")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileError, match=r"architectures.*save_pretrained"):
        convert_model(folder, tmp_path / "after.gguf")
    transformers.XLMRobertaForSequenceClassification.from_pretrained(folder).save_pretrained(folder)
    assert verify_model(tmp_path / "before.gguf", folder, require_exact=True).ok


@pytest.mark.download
@pytest.mark.parametrize(
    "name",
    ["sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "FacebookAI/roberta-base"],
)
def test_real_embedders_in_many_scripts(tmp_path, name):
    path = tmp_path / "out.gguf"
    convert_model(f"hf://{name}", path)
    assert verify_model(path, f"hf://{name}", require_exact=True).ok
    pooling = ["--pooling", "mean"] * ("roberta" in name)  # which names none
    with serving("--model", path, "--embeddings", *pooling) as post:
        found = cosines(embed(post, SCRIPTS), embedder(name).encode(SCRIPTS))
    path.unlink()
    assert found.min() > 0.999


@pytest.mark.download
def test_the_guide(tmp_path):
    page, reranker = ROOT / "docs/guides/embeddings.md", saved("xlm-roberta-reranker", tmp_path)
    commands, servers = examples(page, "sh")
    (program,), (note,) = examples(page, "py"), examples(page, "text")
    printed = ""
    for line in commands.splitlines():
        arguments = [str(reranker) if "bge" in word else word for word in shlex.split(line)[1:]]
        printed += subprocess.check_output(
            [*Q8, *arguments], cwd=tmp_path, stderr=subprocess.STDOUT
        ).decode()
    assert " ".join(note.split()) in " ".join(printed.split())
    with ExitStack() as stack:
        for line in servers.splitlines():
            _, _, model, mode, _, usual_port = shlex.split(line)
            port = free_port()
            stack.enter_context(serving("--model", tmp_path / model, mode, port=port))
            program = program.replace(f":{usual_port}", f":{port}")
        ranked = python(program, cwd=tmp_path, env=os.environ | {"no_proxy": "*"}).splitlines()
    (tmp_path / "embedder.gguf").unlink()
    found = [float(line.split()[0]) for line in ranked]
    assert (len(found), found) == (3, sorted(found, reverse=True))

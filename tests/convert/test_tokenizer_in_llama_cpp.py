"""llama.cpp, given our keys, against each model's own tokenizer and llama.cpp's converter."""

import functools
import itertools
import json
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

import q8codec
from awkward_text import mixtures
from llama_runtime import BUILDS, OLDER, opened
from q8codec.convert.tokenizer.special import KNOWN_ENDS
from q8codec.files.gguf.writer import stored_entries
from q8codec.llama_cpp.loaded import Loaded
from q8codec.verify.keys.differences import key_changes
from q8codec.verify.keys.rules import sort_changes
from support import ROOT
from tokenizer_folders import (
    FAMILIES,
    TINY_KINDS,
    TOKENIZER_FILES,
    editing,
    metadata_of,
    plain,
    rebuild,
    recorded_tokens,
    tiny,
)

pytestmark = pytest.mark.llama

ON_THE_HUB = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert-cased": "google-bert/bert-base-cased",
    "roberta": "FacebookAI/roberta-base",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
    "multilingual-minilm": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}
ENCODERS = ("minilm", "bert-cased", "roberta", "xlm-roberta", "multilingual-minilm")
EVERY_FAMILY = [*FAMILIES, *(pytest.param(name, marks=pytest.mark.download) for name in ON_THE_HUB)]
EVERY_BUILD = (OLDER, *BUILDS)
FEWER_BUILDS = {"gemma-4": BUILDS, "o200k-whole-words": ["newer"], "bert-cased": ["newer"]}
NO_SPACE_AT_THE_START = ("mistral", "phi-3.5")
WIDE_SPACES = ("\u00a0", "\u3000", "\u2028")


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("tokenizers")

    @functools.cache
    def folder(name):
        if name in FAMILIES:
            return rebuild(name, root / name)
        files = [*TOKENIZER_FILES, "config.json"]
        snapshot = snapshot_download(ON_THE_HUB[name], allow_patterns=files)
        return shutil.copytree(snapshot, root / name, ignore=shutil.ignore_patterns("*.safe*"))

    yield folder
    shutil.rmtree(root)


def architecture_of(name):
    if name in FAMILIES:
        return FAMILIES[name].architecture
    return "bert" if name in ENCODERS else "llama"


@functools.cache
def vocabulary_file(folder, architecture="llama", name="model"):
    path = folder / "vocabulary.gguf"
    metadata = metadata_of(folder, architecture, name=name)
    q8codec.write_gguf(path, {}, {"general.architecture": "llama"} | metadata)
    return path


def loaded(folder, architecture="llama", build="newer", name="model"):
    return opened(vocabulary_file(folder, architecture, name), build=build, vocabulary_only=True)


def own_tokenizer(folder, *, pieces=False):
    """A function from text to ids, and some added tokens to mix into the text."""
    if pieces or not (folder / "tokenizer.json").exists():
        from sentencepiece import SentencePieceProcessor

        processor = SentencePieceProcessor(str(folder / "tokenizer.model"))
        return functools.partial(processor.encode, add_bos=True), []
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    added = [token.content for _, token in sorted(tokenizer.get_added_tokens_decoder().items())]
    some = [text for text in added[:4] + added[-4:] if text != "<image_soft_token>"]
    return lambda text: tokenizer.encode(text).ids, some


def disagreements(model, encode, texts):
    return [text for text in texts if model.tokenize(text) != encode(text)]


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_awkward_text_gives_the_ids_of_the_models_own_tokenizer(name, folder_of):
    folder = folder_of(name)
    encode, added = own_tokenizer(folder, pieces=name == "mistral-base")
    without = {"phi-3": WIDE_SPACES, "phi-3.5": WIDE_SPACES, "roberta": ["<mask>"]}.get(name, ())
    texts = mixtures(1000, added, without=without)
    texts += [blank * count + "a" for blank in " \n\t" for count in range(70)]
    if name in NO_SPACE_AT_THE_START:  # so these are chats, which start with a special token
        texts = [added[-1] + text for text in texts]
    recorded = FAMILIES[name].recorded if name in FAMILIES else None
    for build in FEWER_BUILDS.get(name, EVERY_BUILD):
        with loaded(folder, architecture_of(name), build) as model:
            assert disagreements(model, encode, texts) == []
            for text, ids in recorded_tokens(recorded) if recorded else ():
                assert model.tokenize(text, add_special=False, parse_special=False) == ids
            if name not in ENCODERS:
                text = "A  b\n\n\tçé 🦙 \U00020bb7 12"
                assert model.text(model.tokenize(text, add_special=False)) == text


@pytest.mark.parametrize(
    ("name", "build", "text"),
    [
        ("qwen2", "newer", "e\u0301"),
        ("qwen2", "newer", "</s>"),
        ("phi-3", "newer", "<|end|>\u00a0"),
        ("tekken", "newer", "\u043d\u0430\u0414\u043e"),
        ("phi-4-mini", "newer", "\u043d\u0430\u0414\u043e"),
        ("gemma-3", "newer", "a▁▁b"),
        ("mistral", "newer", "Hello"),
        ("mistral-base", "newer", "</s>Hello"),
        pytest.param("minilm", "newer", "한국어", marks=pytest.mark.download),
        pytest.param("minilm", "newer", "a" * 101, marks=pytest.mark.download),
        pytest.param("roberta", "newer", "a <mask>", marks=pytest.mark.download),
        pytest.param("xlm-roberta", "newer", "a\x85b", marks=pytest.mark.download),
        pytest.param("xlm-roberta", "newer", "Vie\u0323\u0302t", marks=pytest.mark.download),
        pytest.param("xlm-roberta", "newer", "\uff76\uff9e", marks=pytest.mark.download),
        pytest.param("bert-cased", "b9222", "Hello", marks=pytest.mark.download),
    ],
)
def test_the_differences_that_the_docs_list_still_exist(name, build, text, folder_of):
    encode, _ = own_tokenizer(folder_of(name))
    with loaded(folder_of(name), architecture_of(name), build) as model:
        assert model.tokenize(text) != encode(text)


SENTENCES = [
    "Где находится вокзал?", "The  cat sat\non the mat. ", "أين محطة القطار؟", "火车站在哪里",
    "駅はどこですか", "기차역이 어디예요?", "रेलवे स्टेशन कहाँ है?", "สถานีรถไฟอยู่ที่ไหน น้ำ",
    "Nhà ga ở đâu? Tiếng Việt", "خیلی\u200cخوب", "ரயில் நிலையம்", "Πού είναι;", "❤️ ﬁn ™",
]  # fmt: skip


@pytest.mark.torch
@pytest.mark.download
@pytest.mark.parametrize("name", ["roberta", "xlm-roberta", "multilingual-minilm"])
def test_texts_and_pairs_in_many_scripts_get_the_ids_of_transformers(name, folder_of):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder_of(name))
    with loaded(folder_of(name), "bert", "b9222") as model:
        assert disagreements(model, tokenizer.encode, SENTENCES) == []
        for pair in itertools.pairwise(SENTENCES):
            assert model.tokenize_pair(*pair) == tokenizer.encode(*pair)


@pytest.mark.parametrize("kind", ["wordpiece", "roberta", "unigram"])
def test_a_pair_of_texts(kind, tmp_path):
    tokenizer = Tokenizer.from_file(str(tiny(kind, tmp_path) / "tokenizer.json"))
    with loaded(tmp_path, "bert") as model:
        assert model.tokenize_pair("hello a", "b c") == tokenizer.encode("hello a", "b c").ids


@pytest.mark.torch
@pytest.mark.parametrize("marked", [" ", "▁"])
def test_xlm_robertas_steps_as_transformers_4_saved_them(marked, tmp_path):
    from transformers import XLMRobertaTokenizer

    words = [AddedToken("word"), AddedToken("<mask>", lstrip=True, special=True)]
    path = str(tiny("unigram", tmp_path, added=words) / "tokenizer.json")
    saved = Tokenizer.from_file(path)
    steps = [normalizers.Strip(left=False)] * (marked == "▁")
    steps.append(normalizers.Replace(Regex(" {2,}"), marked))
    saved.normalizer = normalizers.Sequence([saved.normalizer, *steps])
    saved.pre_tokenizer = pre_tokenizers.Metaspace()
    saved.save(path)
    encode = XLMRobertaTokenizer.from_pretrained(tmp_path).encode
    with loaded(tmp_path, "bert") as model:
        assert disagreements(model, encode, mixtures(300, ["word", "<mask>"])) == []


@pytest.mark.parametrize("name", NO_SPACE_AT_THE_START)
def test_plain_text_is_right_if_it_starts_with_a_space(name, folder_of):
    encode, _ = own_tokenizer(folder_of(name))
    texts = [text for text in mixtures(200) if text and text[0] != " "]
    with loaded(folder_of(name), architecture_of(name)) as model:
        assert [model.tokenize(f" {text}") for text in texts] == list(map(encode, texts))


@pytest.mark.torch
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize(
    "name", ["mistral", "phi-3.5", "gemma-3-json", "llama-3", "qwen2", "qwen3.5"]
)
def test_transformers_reads_the_same_tokenizer_from_the_file(name, folder_of, tmp_path):
    from transformers import TokenizersBackend

    architecture, path = architecture_of(name), tmp_path / "vocabulary.gguf"
    keys = metadata_of(folder_of(name), architecture)
    q8codec.write_gguf(path, {}, {"general.architecture": architecture} | keys)
    theirs = TokenizersBackend.from_pretrained(tmp_path, gguf_file=path.name)
    encode, added = own_tokenizer(folder_of(name))
    texts = ["Hello world", "It's 12345 naïve\n\n  中文 🦙"]
    if architecture != "phi3":  # for which it puts a space there, whatever the file says
        texts.append(f"a{added[1]}b")
    assert [theirs.encode(text) for text in texts] == list(map(encode, texts))


@pytest.mark.torch
@pytest.mark.parametrize(
    ("name", "tokenizer_class", "settings"),
    [
        ("llama-2-model", "LlamaTokenizer", {"add_bos_token": True}),
        ("llama-2-model", "LlamaTokenizer", {"add_eos_token": True}),
        ("llama-2-model", "LlamaTokenizer", {"add_prefix_space": False}),
        ("phi-3", "TokenizersBackend", {}),
        ("gemma-3", "GemmaTokenizer", {}),
        ("qwen2", "Qwen2Tokenizer", {}),
        pytest.param("smollm2", "AutoTokenizer", {}, marks=pytest.mark.download),
        pytest.param("bert-cased", "AutoTokenizer", {}, marks=pytest.mark.download),
    ],
)
def test_a_fine_tune_as_transformers_saves_it(name, tokenizer_class, settings, folder_of, tmp_path):
    import transformers

    tokenizer = getattr(transformers, tokenizer_class).from_pretrained(folder_of(name), **settings)
    added = ["<|tuned|>", "[TOOL]", "<reason>"]
    tokenizer.add_tokens([AddedToken(text, rstrip=name == "phi-3") for text in added[:2]], True)
    tokenizer.add_tokens(AddedToken(added[2], normalized=False, rstrip=name == "phi-3"))
    if name != "phi-3":
        added.append("q8codec")
        tokenizer.add_tokens(added[-1])
    tokenizer.chat_template = {"default": "a\n", "tool_use": "b"}
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.model").unlink(missing_ok=True)
    with editing(tmp_path / "config.json") as config:
        config["vocab_size"] = len(tokenizer) + 5
    texts = mixtures(500, added, without=WIDE_SPACES if name == "phi-3" else ())
    if name == "llama-2-model":  # only a chat is exact, which starts with a special token
        texts = [added[0] + text for text in texts]
    with loaded(tmp_path, architecture_of(name)) as model:
        assert disagreements(model, tokenizer.encode, texts) == []
        assert (model.chat_template(), model.chat_template("tool_use")) == ("a\n", "b")


@pytest.mark.torch
def test_tekken_ignores_a_leftover_add_prefix_space(folder_of, tmp_path):
    from transformers import AutoTokenizer

    shutil.copytree(folder_of("tekken"), tmp_path / "copy", ignore=shutil.ignore_patterns("*.gguf"))
    with editing(tmp_path / "copy/tokenizer_config.json") as config:
        config |= {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": True}
    with editing(tmp_path / "copy/config.json") as config:
        config["model_type"] = "mistral"
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "copy")
    with loaded(tmp_path / "copy") as model:
        assert disagreements(model, tokenizer.encode, mixtures(100)) == []


@pytest.mark.parametrize("kind", sorted(set(TINY_KINDS) - {"first", "where-missing"}))
def test_tiny_tokenizers(kind, tmp_path):
    encode, added = own_tokenizer(tiny(kind, tmp_path))
    with loaded(tmp_path) as model:
        assert disagreements(model, encode, mixtures(300, added)) == []
        assert model.vocabulary_size == 320


@pytest.mark.parametrize("kind", ["byte-level", "always", "first", "never"])
def test_added_words(kind, tmp_path):
    words = ["he", "▁hello", "中文", "é", "a b", "word"]
    tiny(kind, tmp_path, added=[AddedToken(text, normalized=False) for text in words])
    encode, _ = own_tokenizer(tmp_path)
    texts = ["<s>" * (kind == "first") + text for text in mixtures(300, words[2:])]
    with loaded(tmp_path) as model:
        assert disagreements(model, encode, texts) == []


def test_a_space_where_one_is_missing_differs_only_before_a_space(tmp_path):
    encode, _ = own_tokenizer(tiny("where-missing", tmp_path))
    texts = ["hello  a", "<s>hello</s>a b", " hello", "<s> hello"]
    with loaded(tmp_path) as model:
        assert disagreements(model, encode, texts) == texts[2:]


@pytest.mark.parametrize("build", BUILDS)
def test_every_end_token_ends_a_reply_and_no_other_does(build, tmp_path):
    ends = [*KNOWN_ENDS, "<a>", "<b>"]
    encode, _ = own_tokenizer(tiny("byte-level", tmp_path, added=[*ends, "<c>"]))
    with editing(tmp_path / "generation_config.json") as generation:
        generation["eos_token_id"] = encode("".join(ends))
    with loaded(tmp_path, build=build) as model:
        assert list(filter(model.ends_generation, range(320))) == encode("<|stop|>" + "".join(ends))


@pytest.mark.parametrize("build", BUILDS)
def test_a_name_with_phi3_does_not_change_another_tokenizer(build, tmp_path):
    encode, _ = own_tokenizer(tiny("always", tmp_path))
    with loaded(tmp_path, build=build, name="Distilled-from-Phi-3") as model:
        assert model.tokenize("</s> a") == encode("</s> a")


# For each: the converter's class, and the keys in which we differ from it on purpose.
CONVERTED = {
    "llama-2": ("LlamaForCausalLM", set()),
    "llama-2-model": ("LlamaForCausalLM", set()),
    "llama-2-json": ("LlamaForCausalLM", {"scores"}),  # it gives every token the same score
    "mistral-base": ("MistralForCausalLM", set()),
    "phi-3": ("Phi3ForCausalLM", set()),
    "llama-3": ("LlamaForCausalLM", {"clean_spaces"}),
    "qwen2": ("Qwen2ForCausalLM", set()),
    "gemma-3": ("Gemma3ForCausalLM", set()),
    "gemma-4": ("Gemma4ForConditionalGeneration", set()),
    "smollm2": ("LlamaForCausalLM", set()),
    "gpt2": ("GPT2LMHeadModel", {"clean_spaces"}),
    "minilm": ("BertModel", set()),
}


def as_llama_cpp_reads(keys):
    """With llama.cpp's defaults for absent keys, and without the keys that it does not use."""
    model, pre = keys["model"], keys.get("pre")
    defaults = {
        "add_bos_token": model in ("llama", "bert") or pre == "llama-bpe",
        "add_eos_token": False,
        "add_space_prefix": model == "llama",
        "clean_spaces": model == "bert" or pre in ("gpt-2", "llama-bpe"),
        "normalizer.strip_accents": keys.get("normalizer.lowercase", True),
    }
    if model == "llama":
        defaults |= {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    unused = {"llama": {"metaspace.prepend_scheme"}, "bert": {"pre"}, "gemma4": {"scores"}}
    return {
        key: value for key, value in (defaults | keys).items() if key not in unused.get(model, ())
    }


def harmful_keys(ours, theirs):
    ours, theirs = (Loaded(stored_entries(keys, big_endian=False), {}) for keys in (ours, theirs))
    differences, _ = sort_changes(key_changes(ours.keys.stored, theirs.keys.stored), ours, theirs)
    return {change.key.rpartition(".")[2] for each in differences for change in each.changes}


@pytest.mark.torch
@pytest.mark.download
def test_the_keys_are_those_of_llama_cpps_converter(folder_of, tmp_path):
    jobs = [f"{kind}={folder_of(name)}" for name, (kind, _) in CONVERTED.items()]
    script = ROOT / "scripts/converter_vocabulary.py"
    subprocess.run([sys.executable, script, tmp_path, *jobs], check=True)
    for name, (_, expected) in CONVERTED.items():
        theirs = as_llama_cpp_reads(plain(json.loads((tmp_path / f"{name}.json").read_bytes())))
        ours = as_llama_cpp_reads(plain(metadata_of(folder_of(name), architecture_of(name))))
        differing = {key for key in theirs | ours if theirs.get(key) != ours.get(key)}
        assert (name, differing) == (name, expected)
        # `verify --source` accepts its keys, unless they tokenize otherwise.
        written = json.loads((tmp_path / f"{name}.json").read_bytes())
        failing = harmful_keys(metadata_of(folder_of(name), architecture_of(name)), written)
        assert (name, failing) == (name, expected & {"scores"})

import struct
from pathlib import Path

import numpy as np
import pytest

import llama_cpp
from checkpoints import rewritten
from q8codec import DataError, FileError, edit_model, open_gguf, write_gguf
from support import MODELS, TINY, TINY_LLAMA, TINY_Q8, raw_gguf, u32

KEYS = {
    "general.name": "old",
    "u8": np.uint8(1),
    "u32": 5,
    "i64": np.int64(-1),
    "f32": 0.5,
    "f64": np.float64(0.5),
    "flag": True,
    "ids": np.array([1, 2], np.uint16),
    "scores": [0.5],
    "words": ["a"],
}
TEMPLATE = "{% for m in messages %}\n\N{SNOWMAN} {{ m.content }}\n{% endfor %}\n"


@pytest.fixture
def edit(q8):
    write_gguf("in.gguf", {"x": np.arange(5, dtype="f4")}, KEYS)
    return lambda *arguments: q8("edit", "in.gguf", "out.gguf", *arguments)


def entries(q8, path="out.gguf"):
    listed = q8("inspect", path, "--json").json["metadata"]
    return {key: (entry["type"], entry["value"]) for key, entry in listed.items()}


@pytest.mark.parametrize(
    ("setting", "kind", "value"),
    [
        ("general.name=123", "STRING", "123"),
        ("general.name= a=b ", "STRING", " a=b "),
        ("general.name=", "STRING", ""),
        ("u8=255", "U8", 255),
        ("u32= 007", "U32", 7),
        ("u32:u32=0", "U32", 0),
        ("i64=-9223372036854775808", "I64", -(2**63)),
        ("f32=10000", "F32", 10000.0),
        ("f32=.25e1", "F32", 2.5),
        ("f32=0.0", "F32", 0.0),
        ("f64=1e-300", "F64", 1e-300),
        ("flag=False", "BOOL", False),
        ("ids=[3, 4, 5]", "U16[]", [3, 4, 5]),
        ("ids=[]", "U16[]", []),
        ("scores=[1, 0.5]", "F32[]", [1.0, 0.5]),
        ('words=["b", "c"]', "STRING[]", ["b", "c"]),
        ("new=5", "U32", 5),
        ("new=-5", "I32", -5),
        ("new=0.5", "F32", 0.5),
        ("new=true", "BOOL", True),
        ("new=[INST]", "STRING", "[INST]"),
        ("new=nan", "STRING", "nan"),
        ("new:string=5", "STRING", "5"),
        ("new:U64=5", "U64", 5),
        ("new:I8[]=[-1]", "I8[]", [-1]),
        ("general.version=1.0", "STRING", "1.0"),
        ("general.sampling.temp=1", "F32", 1.0),
        ("general.sampling.top_k=40", "I32", 40),
        ("general.alignment=64", "U32", 64),
        ("llama.rope.freq_base=500000", "F32", 500000.0),
        ("llama.rope.scaling.factor=4", "F32", 4.0),
        ("llama.attention.max_alibi_bias=8", "F32", 8.0),
        ("tokenizer.ggml.scores=[0, 1]", "F32[]", [0.0, 1.0]),
        ("tokenizer.ggml.pre=2", "STRING", "2"),
        ('general.datasets=["a"]', "STRING[]", ["a"]),
        ("new=[1, 2.5]", "F32[]", [1.0, 2.5]),
    ],
)
def test_setting_a_key(q8, edit, setting, kind, value):
    key, ran = setting.split("=")[0].split(":")[0], edit("--set", setting)
    assert ran.status == 0
    assert list(entries(q8).items()) == list(
        (entries(q8, "in.gguf") | {key: (kind, value)}).items()
    )
    assert (f"'new' is new, and is {kind}\n" in ran.err) == (key == "new")
    with open_gguf("out.gguf") as model:
        assert model.tensors["x"].decode().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--set u8=256", "'u8': 256 does not fit"),
        ("--set u32=-1", "does not fit"),
        ("--set u32=1.5", "does not fit U32"),
        ("--set u32=true", "does not fit U32"),
        ("--set u32=4,096", "does not fit U32"),
        ("--set u32=", "does not fit U32"),
        (f"--set f32=1{'0' * 400}", "does not fit"),
        ("--set f32=1e39", "does not fit"),
        ("--set f32=1e-50", "does not fit F32"),
        ("--set f32=1e999", "does not fit F32"),
        ("--set f32=nan", "does not fit F32"),
        ("--set new=1e999", "does not fit F32"),
        ("--set new=1e-60", "does not fit F32"),
        ("--set new=[1,NaN]", "item 1"),
        ("--set tokenizer.ggml.add_bos_token=0", "does not fit BOOL"),
        ("--set tokenizer.ggml.eot_token_id=<eot>", "does not fit U32"),
        ("--set tokenizer.ggml.padding_token_id=-1", "does not fit"),
        ("--set llama.rope.scaling.original_context_length=4k", "does not fit U32"),
        ("--set llama.rope.scaling.finetuned=yes", "does not fit BOOL"),
        ("--set flag=1", "does not fit BOOL"),
        ("--set ids=3", "give a list"),
        ("--set ids=[1,70000]", "does not fit"),
        ("--set ids=[1,2.5]", "item 1, 2.5, does not fit U16[]"),
        ("--set scores=[NaN]", "item 0"),
        ("--set words=[1]", "item 0"),
        ("--set new=[null]", "no type"),
        ("--set general.tags=chat", "give a list"),
        ("--set general.alignment=24", "power of two"),
        ("--set u32:F32=1", "it is U32; to make it F32, delete it too"),
        ("--set split.count=2", "--split-size"),
        ("--set =1", "not empty"),
        ("--set u32", "has no ="),
        ("--set u32=1 --set u32=2", "more than once"),
        ("--set u32=1 --set u32:U32=2", "more than once"),
        ("--set-file general.name=absent", "absent: No such file"),
        ("--delete general.nmae", "did you mean 'general.name'"),
        ("--split-size 0", "such as 45G"),
        ("--split-size 4,5G", "such as 45G"),
    ],
)
def test_refusals(edit, arguments, words):
    ran = edit(*arguments.split())
    assert (ran.status, Path("out.gguf").exists()) == (2, False)
    assert words in ran.err


def test_deleting_and_retyping(q8, edit):
    assert edit("--delete", "f*", "--delete", "u32", "--set", "u32:F32=1").status == 0
    assert list(entries(q8)) == ["general.name", "u8", "i64", "ids", "scores", "words", "u32"]
    assert entries(q8)["u32"] == ("F32", 1.0)


def test_values_from_python(q8, edit):
    values = {"u8": np.int64(9), "f32": 2, "ids": np.arange(2), "general.x": np.int8(1), "s": "5"}
    edit_model("in.gguf", "out.gguf", set=values, delete="words")
    expected = [("U8", 9), ("F32", 2.0), ("U16[]", [0, 1]), ("I8", 1), ("STRING", "5")]
    assert [entries(q8)[key] for key in values] == expected
    for wrong in ({"u32": "5"}, {"general.name": 5}):
        with pytest.raises(DataError, match="does not fit"):
            edit_model("in.gguf", "other.gguf", set=wrong)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_template_from_a_file(q8, edit, encoding, newline):
    Path("chat.jinja").write_text(TEMPLATE, encoding, newline=newline)
    assert edit("--set-file", "tokenizer.chat_template=chat.jinja").status == 0
    assert entries(q8)["tokenizer.chat_template"] == ("STRING", TEMPLATE)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_file_that_is_not_utf8(edit, encoding):
    Path("chat.jinja").write_text("{{ x }}" + "\xe9" * (encoding == "cp1252"), encoding)
    assert "chat.jinja is not UTF-8" in edit("--set-file", "general.name=chat.jinja").err


def test_no_input_is_replaced(edit):
    Path("out.gguf").write_text("a template")
    assert "is the input" in edit("--set-file", "general.name=out.gguf", "--force").err
    with pytest.raises(FileError, match="is the input"):
        edit_model("in.gguf", "in.gguf", force=True)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("alignment", [32, 256])
def test_any_tensors_survive_a_split_and_a_merge(tmp_path, order, alignment):
    junk = np.random.default_rng(0).bytes
    tensors = [
        ("q4_k", (3, 256), 12, junk(3 * 144)),
        ("nan", (7,), 0, b"\xff" * 28),
        ("unknown", (2, 5), 99, junk(512)),
        ("empty", (0, 32), 8, b""),
        ("q8_1", (20, 32), 9, junk(720)),
    ]
    pairs = [("n", u32(1, order)), ("odd", struct.pack(f"{order}IB", 7, 2))]
    source = raw_gguf(tmp_path / "in.gguf", tensors, pairs, order=order, alignment=alignment)
    shards = edit_model(source, tmp_path / "s.gguf", set={"n": 2}, split_size="1K").outputs
    assert len(shards) > 1
    assert max(shard.stat().st_size for shard in shards) <= 1000
    edit_model(shards[-1], tmp_path / "merged.gguf", set={"n": 1})
    assert (tmp_path / "merged.gguf").read_bytes() == source.read_bytes()


@pytest.mark.parametrize("limit", [18_000, 25_001, 60_000, TINY_Q8.stat().st_size - 1])
def test_shards_are_as_full_as_the_size_allows(tmp_path, limit):
    summary = edit_model(TINY_Q8, tmp_path / "s.gguf", split_size=limit)
    sizes = [path.stat().st_size for path in summary.outputs]
    assert (max(sizes) <= limit, sum(sizes), summary.notes) == (True, summary.bytes, [])

    def dry_run(size):
        return edit_model(TINY_Q8, tmp_path / "t.gguf", split_size=size, dry_run=True)

    assert (dry_run(max(sizes)).bytes, dry_run(max(sizes)).notes) == (summary.bytes, [])
    assert len(dry_run(max(sizes)).outputs) == len(sizes)


def test_sizes_that_need_no_shards_or_cannot_be_met(tmp_path):
    for size in (TINY_Q8.stat().st_size, "105KiB", "0.2 MB", "1g"):
        summary = edit_model(TINY_Q8, tmp_path / "s.gguf", split_size=size, force=True)
        assert summary.outputs[0].read_bytes() == TINY_Q8.read_bytes()
    summary = edit_model(TINY_Q8, tmp_path / "s.gguf", split_size="10K")
    assert "2 of the files are over 10,000 bytes" in summary.notes[0]


def test_merging_llama_cpps_shards(tmp_path):
    edit_model(MODELS / "split-00002-of-00003.gguf", tmp_path / "merged.gguf")
    assert (tmp_path / "merged.gguf").read_bytes() == (MODELS / "rules.gguf").read_bytes()


@pytest.mark.llama
@pytest.mark.download
def test_llama_cpp_runs_the_shards(tmp_path, smollm_gguf):
    shards = edit_model(smollm_gguf, tmp_path / "s.gguf", split_size="100M").outputs
    prompt = "-p", "The capital of France is", "-n", 6, "--temp", 0, "-no-cnv", "-c", 64
    assert len(shards) == 3
    assert "Paris" in llama_cpp.run("llama-completion", "-m", shards[0], *prompt).stdout
    for shard in shards:
        shard.unlink()


def test_bytes_after_the_last_tensor_are_not_dropped_quietly(edit):
    assert edit().err == ""
    with open("in.gguf", "ab") as file:
        file.write(b"a signature")
    assert "11 bytes after the last tensor of in.gguf are left out" in edit("--force").err


def test_only_an_unknown_key_is_remarked_on(q8):
    usual = ["general.license", "general.author", "general.base_model.2.name", "llama.logit_scale"]
    settings = [word for key in [*usual, "general.licence"] for word in ("--set", f"{key}=1")]
    (note,) = q8("edit", TINY_Q8, "out.gguf", *settings).err.splitlines()
    assert note.endswith("'general.licence' is new, and is STRING; did you mean 'general.license'?")


@pytest.mark.parametrize("command", ["edit", "quantize", "convert"])
def test_a_token_that_the_model_lacks_is_refused(q8, command):
    q8("convert", TINY_LLAMA, "in.gguf", "--dtype", "f16")
    source = TINY_LLAMA if command == "convert" else "in.gguf"
    ran = q8(command, source, "out.gguf", "--set", "tokenizer.ggml.eos_token_id=128009")
    assert (ran.status, "there is no token 128009" in ran.err) == (2, True)
    assert q8(command, source, "out.gguf", "--set", "tokenizer.ggml.eos_token_id=5").status == 0
    assert q8("inspect", "out.gguf", "--key", "tokenizer.ggml.eos_token_id").out == "5\n"


def test_a_template_goes_out_to_a_file_and_back(q8, tmp_path):
    key, template = "tokenizer.chat_template", '{{ "é\\n" }}\n{{ messages }}'
    edit_model(TINY_Q8, "in.gguf", set={key: template})
    (tmp_path / "raw.jinja").write_bytes(
        q8("inspect", "in.gguf", "--key", key, "--raw").out.encode()
    )
    (tmp_path / "quoted.jinja").write_text(q8("inspect", "in.gguf", "--key", key).out)
    assert q8("edit", "in.gguf", "out.gguf", "--set-file", f"{key}=raw.jinja").status == 0
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "in.gguf").read_bytes()
    assert "but JSON" in q8("edit", "in.gguf", "x", "--set-file", f"{key}=quoted.jinja").err
    assert "a file's name" in q8("edit", "in.gguf", "x", "--set", f"{key}.tool_use=raw.jinja").err
    assert q8("edit", "in.gguf", "x", "--set", f"{key}=chatml").status == 0  # built into llama.cpp


@pytest.mark.parametrize("command", ["edit", "quantize", "convert"])
@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("llama.block_count=9", "the tensors are those of 2 layers"),
        ("llama.attention.head_count_kv=4", "other shapes than its keys call for"),
        ("llama.expert_used_count=2", "the model has 0 experts"),
        ('tokenizer.ggml.tokens=["a"]', "the vocabulary has 1 token"),
        ("tokenizer.chat_template={% for m in messages %}{% endfo %}", "line 1: Encountered"),
    ],
)
def test_keys_that_verify_would_fail_are_not_written(q8, command, setting, words):
    q8("convert", TINY_LLAMA, "in.gguf", "--dtype", "f16")
    ran = q8(
        command, TINY_LLAMA if command == "convert" else "in.gguf", "out.gguf", "--set", setting
    )
    assert (ran.status, words in ran.err, Path("out.gguf").exists()) == (2, True, False)


def test_deletions_overrides_and_stamps_are_held_to_that_too(q8):
    q8("convert", TINY_LLAMA, "in.gguf", "--dtype", "f16")
    for arguments in [
        "edit in.gguf out.gguf --delete llama.attention.head_count",
        "quantize in.gguf out.gguf --override-kv llama.block_count=int:1",
        "quantize in.gguf out.gguf Q4_0 --pure --set general.file_type=1",
    ]:
        assert "would contradict itself" in q8(*arguments.split()).err
    ran = q8("edit", "in.gguf", "out.gguf", "--set", "tokenizer.ggml.pre=mine")
    assert (ran.status, "llama.cpp will not run the file" in ran.err) == (0, True)


def test_a_file_with_two_faults_is_mended_one_key_at_a_time(q8):
    q8("convert", TINY_LLAMA, "in.gguf")
    faulty = rewritten(Path("in.gguf"), {"llama.block_count": 3, "llama.embedding_length": 32})
    assert q8("edit", faulty, "a.gguf", "--set", "llama.block_count=4").status == 2
    assert q8("edit", faulty, "a.gguf", "--set", "llama.block_count=2").status == 0
    assert q8("edit", "a.gguf", "b.gguf", "--set", "llama.embedding_length=64").status == 0
    assert q8("verify", "b.gguf").status == 0


@pytest.mark.parametrize(
    ("override", "entry"),
    [
        ("general.x=bool:true", ("BOOL", True)),
        ("general.version=int:2", ("U32", 2)),
        ("general.sampling.top_k=int:20", ("U32", 20)),
        ("myorg.scale=int:3", ("U32", 3)),
        ("general.name=bool:true", None),
        ("llama.rope.scaling.factor=int:4", None),
        ("llama.expert_weights_scale=int:4", None),
    ],
)
def test_an_override_has_its_own_type_unless_llama_cpp_needs_another(q8, override, entry):
    ran = q8("quantize", TINY, "out.gguf", "--override-kv", override)
    assert ran.status == (0 if entry else 2)
    assert entry is None or entries(q8)[override.partition("=")[0]] == entry

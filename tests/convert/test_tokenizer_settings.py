"""Every setting that the installed transformers and tokenizers have is read, or is harmless."""

import inspect
import json
import re

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, processors

from q8codec import Q8Error
from q8codec.convert.tokenizer import schema
from tokenizer_folders import TINY_KINDS, metadata_of, plain, tiny, write_json

HARMLESS_IN_THE_CONFIG = {
    "They say how to fill or cut a batch, which is for llama.cpp's caller to do": (
        "max_len model_max_length padding_side truncation_side model_input_names tokenizer_padding "
        "tokenizer_truncation _json_padding _json_truncation"
    ),
    "They bear on messages before they are a text, or on a reply after it is one": (
        "chat_control_tokens sanitize_control_tokens response_schema response_template errors "
        "use_default_system_prompt "
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    ),
    "They are records, or change only offsets and logging": (
        "_commit_hash backend files_loaded is_local local_files_only name_or_path processor_class "
        "trim_offsets verbose"
    ),
    "transformers sets them from the files, or they are objects that JSON cannot hold": (
        "_spm_precompiled_charsmap merges_file post_processor tokenizer tokenizer_file "
        "tokenizer_object unk_id vocab_file"
    ),
}
CLASSES = ("Bert", "GPT2", "Gemma", "Llama", "Qwen2", "Qwen3_5", "Roberta", "XLMRoberta")


@pytest.mark.torch
def test_the_settings_of_tokenizer_config_json():
    import transformers

    base, backend = transformers.PreTrainedTokenizerBase, transformers.TokenizersBackend
    classes = [getattr(transformers, f"{name}Tokenizer") for name in CLASSES]
    found = {name for each in classes for name in inspect.signature(each).parameters} - {"kwargs"}
    readers = {
        r"\w*kwargs": [
            *(each.__init__ for each in (base, backend, *classes)),
            base._from_pretrained,
            backend.convert_to_native_format,
            backend._convert_from_sentencepiece,
        ],
        "tokenizer_config": [base.from_pretrained, transformers.AutoTokenizer.from_pretrained],
    }
    for settings, functions in readers.items():
        code = "".join(map(inspect.getsource, functions))
        found.update(re.findall(rf'{settings}(?:\.pop\(|\.get\(|\[)\s*"(\w+)"', code))
        found.update(re.findall(rf'"(\w+)" (?:not )?in {settings}\b', code))
    harmless = set(" ".join(HARMLESS_IN_THE_CONFIG.values()).split())
    assert found - set(schema.TokenizerConfig.__struct_fields__) == harmless


# As "type.setting", where the type is that of the step which holds it.
HARMLESS_IN_THE_JSON = {
    "The file's format, and how to fill or cut a batch": ".version .truncation .padding",
    "They change only offsets": (
        "ByteLevel.trim_offsets RobertaProcessing.trim_offsets RobertaProcessing.add_prefix_space"
    ),
    "Every byte has a token, so none is unknown": "BPE.unk_token BPE.fuse_unk",
    "It names a token that is found by its id": "TemplateProcessing.tokens",
    "llama.cpp has no segments, which the families that have them allow for": (
        "TemplateProcessing.type_id"
    ),
    "They change only the space at the start of a reply, or the text that no encoder writes": (
        "decoder.add_prefix_space decoder.trim_offsets decoder.use_regex decoder.prepend_scheme "
        "decoder.split decoder.prefix decoder.cleanup"
    ),
}


def settings_in(content, owner=""):
    """Each single value as its name, its container and its key. The vocabulary is no setting."""
    for key, value in content.items() if isinstance(content, dict) else enumerate(content):
        if key in ("vocab", "merges", "added_tokens", "type", "cls", "sep", "id", "ids"):
            continue
        if isinstance(value, dict | list) and key != "tokens":
            inner = value.get("type", owner) if isinstance(value, dict) else owner
            yield from settings_in(value, "decoder" if "decoder" in (key, owner) else inner)
        else:
            yield f"{owner}.{key}", content, key


def other_values(value):
    if isinstance(value, bool | int):
        return [not value] if isinstance(value, bool) else [value + 1, value // 2]
    return [False, 0.5, "a"] if value is None else ["a"]


def outcome(folder):
    try:
        return [plain(metadata_of(folder, architecture)) for architecture in ("llama", "bert")]
    except Q8Error:
        return None


def test_each_other_setting_of_tokenizer_json_changes_the_keys_or_is_refused(tmp_path):
    without_effect = set()
    for kind in set(TINY_KINDS) - {"tokenizer.model"}:
        path = tiny(kind, tmp_path / kind) / "tokenizer.json"
        tokenizer = Tokenizer.from_file(str(path))
        if kind == "roberta":
            tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
        if kind == "wordpiece":
            tokenizer.decoder = decoders.WordPiece()
        content = json.loads(tokenizer.to_str())
        write_json(path, content)
        original = outcome(path.parent)
        assert original
        for name, container, key in settings_in(content):
            usual, outcomes = container[key], []
            for container[key] in other_values(usual):
                write_json(path, content)
                outcomes.append(outcome(path.parent))
            container[key] = usual
            if all(each == original for each in outcomes):
                without_effect.add(name)
    assert without_effect == set(" ".join(HARMLESS_IN_THE_JSON.values()).split())


def test_every_flag_of_an_added_token_is_read():
    assert AddedToken("a").__getstate__().keys() == set(schema.AddedToken.__struct_fields__) - {
        "id"
    }

"""What the summary of a conversion says where llama.cpp can tokenize ordinary text otherwise."""

from collections.abc import Iterator

from q8codec.convert.tokenizer.gathering import Tokenizer
from q8codec.convert.tokenizer.pipelines import Kind, Prefix
from q8codec.convert.tokenizer.schema import ModelConfig

NEWER = "llama-cpp-python 0.3.38 has such a build"


def tokenizer_notes(tokenizer: Tokenizer, model: ModelConfig) -> Iterator[str]:
    pipeline, config = tokenizer.pipeline, tokenizer.config
    if pipeline.kind is Kind.WORDPIECE and not (pipeline.lowercases and pipeline.strips_accents):
        yield (
            "this tokenizer keeps case or accents, so it needs llama.cpp from after 9 June 2026, "
            f"with pull request 24371 ({NEWER}). b9222 and older load the file, but lowercase "
            "each text and strip its accents, which gives wrong results"
        )
    if pipeline.name == "inkling2":
        yield f"this tokenizer needs a newer llama.cpp than b9222, which does not load it ({NEWER})"
    if pipeline.prefix is Prefix.FIRST:
        yield (
            "a chat that starts with a special token gets the model's own tokens. Start any other "
            "text with a space: the model's tokenizer adds one there, and llama.cpp will not"
        )
    if tokenizer.gets_more_spaces:
        yield (
            "this model has no chat template, so its tokenizer is set for plain text: llama.cpp "
            "puts a space after each special token, where transformers puts none. For a chat "
            "model, add its template to the folder and convert again"
        )
    tokenizer_class = config.tokenizer_class or ""
    if pipeline.keeps_last_space and not tokenizer_class.startswith("XLMRoberta"):
        yield (
            "the model's tokenizer makes a token of white space at the end of a text, and "
            "llama.cpp drops it: strip each text wherever you compare their results"
        )
    # For other model types, transformers 5 passes over this class and follows tokenizer.json.
    is_rebuilt = model.model_type == "llama" and tokenizer_class.startswith("Llama")
    has_chat = pipeline.prefix is Prefix.ALWAYS and tokenizer.templates
    if is_rebuilt and has_chat and not config.legacy:
        yield (
            "a space is put after each special token, as in transformers 4. Version 5 puts none: "
            "if you trained with it, convert the tokenizer files that it saves"
        )

"""What Sentence Transformers does outside the network, and so llama.cpp's caller must do."""

from collections.abc import Iterator, Mapping
from typing import Any

from q8codec.convert.config import Config
from q8codec.convert.description import Description
from q8codec.convert.embedders_rerankers.head import Head
from q8codec.convert.embedders_rerankers.messages import pattern_of
from q8codec.convert.embedders_rerankers.modules import MODEL_SETTINGS, Modules
from q8codec.convert.embedders_rerankers.ranking import TEMPLATE_KEY, looks_like_reranker
from q8codec.convert.embedders_rerankers.settings import IDENTITY
from q8codec.convert.tokenizer.gathering import read_tokenizer
from q8codec.phrases import some_of
from q8codec.storage.folders import Folder
from q8codec.storage.json_files import read_optional_json

_TOKENIZER_CONFIG = "tokenizer_config.json"
# The Transformer module's limits on tokens. Each overrides the next, and the tokenizer's own.
_LIMITS = (
    "processing_kwargs.text.max_length",
    "tokenizer_args.model_max_length",
    "processor_kwargs.model_max_length",
    "max_seq_length",
)
# The prompts that encode_query and encode_document look for, in their order.
_PROMPT_NAMES = {"query": ["query"], "document": ["document", "passage", "corpus"]}
_NEED_LENGTHS = ("dot", "dot_product", "euclidean", "manhattan")


def _prompts_by_use(modules: Modules) -> dict[str, str | None]:
    """The default one, for any "text", and those for a "query" and a "document"."""
    prompts, default = modules.prompts, modules.default_prompt
    found = {
        use: next((prompts[name] for name in names if name in prompts), None)
        for use, names in _PROMPT_NAMES.items()
    }
    return {"text": default} | {use: text for use, text in found.items() if text}


def _on_prompts(modules: Modules) -> Iterator[str]:
    by_use = _prompts_by_use(modules)
    for use, prompt in by_use.items():
        if prompt and use == "text":
            unless = " that gets no other prompt" * (len(by_use) > 1)
            yield f"put {prompt!r} before each text{unless}, as Sentence Transformers does"
        elif prompt:
            yield f"for search, put {prompt!r} before each {use}"
    if others := [name for name, text in modules.prompts.items() if text not in by_use.values()]:
        yield f"{MODEL_SETTINGS} has prompts to put before other texts: {some_of(others, 3)}"


def _on_messages(folder: Folder, modules: Modules, keys: Mapping[str, Any]) -> Iterator[str]:
    tokenizer = read_tokenizer(folder)
    for use, prompt in _prompts_by_use(modules).items():
        purpose = "" if use == "text" else "for search, "
        if pattern := pattern_of(tokenizer, modules, {"user": "{text}"}, prompt):
            yield f"{purpose}write each {use} in place of {{text}} in {pattern!r}"
        else:
            system = f", after the system message {prompt!r}" if prompt else ""
            yield f"{purpose}put each {use} through the chat template as a user's message{system}"
    if keys.get("tokenizer.ggml.add_bos_token") or keys.get("tokenizer.ggml.add_eos_token"):
        yield (
            "llama.cpp would add special tokens around that, and Sentence Transformers does not:"
            " get the ids from llama-server's /tokenize, and send those in place of the text"
        )


def _on_length(folder: Folder, head: Head, context: int) -> Iterator[str]:
    """Past the context length there is no need to say anything: llama.cpp refuses the text."""
    modules = head.modules
    tokenizer = Config(read_optional_json(folder, _TOKENIZER_CONFIG), place=_TOKENIZER_CONFIG)
    limits = [*((modules.text, key) for key in _LIMITS), (tokenizer, "model_max_length")]
    stated = [settings.number(key) for settings, key in limits if settings.get(key) is not None]
    if not stated or stated[0] >= context:
        return
    end = "start" if tokenizer.get("truncation_side") == "left" else "end"
    what, where = "text", f"its {end}"
    if head.is_classifier or head.question:
        what, where = "pair", f"the {end} of the {'document' if head.question else 'longer text'}"
    has_prompt = head.question or modules.takes_messages or modules.prompts
    around = "the special tokens and the prompt" if has_prompt else "the special tokens"
    yield (
        f"cut each {what} to {int(stated[0]):,} tokens, as Sentence Transformers does. Drop tokens"
        f" from {where}, but keep {around}, which count too"
    )


def _on_vectors(modules: Modules) -> Iterator[str]:
    if modules.model.get("truncate_dim") is not None:
        size = modules.model.count("truncate_dim")
        yield (
            f"keep only the first {size:,} values of each vector, as Sentence Transformers does,"
            " and normalize it again"
        )
    similarity = modules.model.get("similarity_fn_name")
    if similarity in _NEED_LENGTHS and not modules.of_kind("Normalize"):
        yield (
            f"the model's similarity is {similarity}, of vectors that are not normalized: send"
            ' "embd_normalize": -1 with each request to llama-server'
        )


def _on_classifier(modules: Modules, config: Config) -> Iterator[str]:
    activation = (
        modules.model.get("activation_fn")
        or config.section("sentence_transformers").get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    applied = f", to which CrossEncoder applies {str(activation).rpartition('.')[2]:.40}"
    yield (
        "this is a reranker, for llama-server --reranking. Its score is transformers' logit"
        + applied * (activation not in IDENTITY)
    )
    if modules.default_prompt:
        yield f"put {modules.default_prompt!r} before each query, as Sentence Transformers does"


def _on_ranking(described: Description) -> Iterator[str]:
    config, head = described.config, described.head
    if head.question:
        yield (
            "this is a reranker, for llama-server --reranking. Its score is the probability of yes"
            f" rather than no. Its instruction is in the key {TEMPLATE_KEY}"
        )
    elif head.is_classifier:
        yield from _on_classifier(head.modules, config)
    elif not head.pooling_type and looks_like_reranker(described.folder, config, described.card):
        yield (
            "the model's name or card says that it is a reranker, but it has no ranking head, so"
            " the scores of llama-server --reranking would mean nothing. q8codec writes one for"
            " XLM-RoBERTa and RoBERTa classifiers and for Qwen3-Reranker"
        )


def usage_advice(described: Description, keys: Mapping[str, Any]) -> Iterator[Iterator[str]]:
    """The advice on each subject, so that a bad setting costs only its own."""
    folder, head, modules = described.folder, described.head, described.head.modules
    yield _on_ranking(described)
    if not modules.chain:
        return
    if not (head.question or head.is_classifier):
        yield (
            _on_messages(folder, modules, keys) if modules.takes_messages else _on_prompts(modules)
        )
        yield _on_vectors(modules)
    yield _on_length(folder, head, keys[f"{described.family.architecture}.context_length"])

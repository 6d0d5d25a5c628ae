"""What turns the network's last states into an embedding or a score."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from q8codec.convert.card import Card
from q8codec.convert.config import Config
from q8codec.convert.embedders_rerankers import ranking
from q8codec.convert.embedders_rerankers.modules import (
    LIST,
    Modules,
    dense_size,
    pooling_type,
    read_modules,
    require_same_case,
    require_task,
)
from q8codec.convert.embedders_rerankers.settings import require
from q8codec.convert.families.bert import NO_SEGMENTS, is_classifier
from q8codec.convert.families.common import class_name
from q8codec.convert.families.embedders_rerankers import EMBEDDING_GEMMA, QWEN3_RERANKER
from q8codec.convert.family import Family
from q8codec.convert.tokenizer.templates import KEY, template_keys
from q8codec.storage.folders import Folder

# Settings with which no converter gives a file that llama.cpp runs as transformers does.
_UNRUNNABLE = [
    (
        "model_type",
        "whisper",
        "llama.cpp does not run Whisper. whisper.cpp does, from a format that is not GGUF: use its"
        " models/convert-h5-to-ggml.py",
    ),
    (
        "model_type",
        "mpnet",
        "llama.cpp has no MPNet, whose attention has a bias for relative positions. Run it with"
        " Sentence Transformers, or embed your texts anew with a BERT such as"
        " hf://sentence-transformers/all-MiniLM-L6-v2",
    ),
    ("architectures", ["BertForSequenceClassification"], NO_SEGMENTS),
    (
        "architectures",
        ["Qwen3ForSequenceClassification"],
        "such a model does not say what prompt it needs. Rank with transformers, or convert the"
        " Qwen3-Reranker that it was made from",
    ),
]


class Head(NamedTuple):
    """A language model has none of these."""

    modules: Modules
    pooling_type: int | None
    question: ranking.Question | None
    is_classifier: bool

    def variant_of(self, family: Family, config: Config) -> Family:
        """The table for this model, given the usual one for its model type."""
        if self.question:
            return QWEN3_RERANKER
        is_gemma = config.get("model_type") in EMBEDDING_GEMMA.model_types
        embeds = self.pooling_type or class_name(config) in EMBEDDING_GEMMA.classes
        if is_gemma and embeds and config.flag("use_bidirectional_attention"):
            return EMBEDDING_GEMMA
        return family

    def settings(self, family: Family, config: Config) -> dict[str, Any]:
        """Those that the tables read beside config.json's."""
        hidden, has_place = config.count("hidden_size"), family is EMBEDDING_GEMMA
        return {
            "pooling_type": self.pooling_type,
            "dense_size": dense_size(self.modules, hidden, is_possible=has_place),
            "answer_ids": self.question and (self.question.yes, self.question.no),
        }

    def tokenizer_keys(
        self, folder: Folder, config: Config, keys: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The tokenizer's keys, with a reranker's prompt, if the tokenizer suits this head."""
        require_same_case(self.modules, keys)
        if self.is_classifier:
            ranking.require_one_segment(folder, config)
        if not self.question:
            return dict(keys)
        names = dict.fromkeys([*keys.get(f"{KEY}s", ()), ranking.TEMPLATE])
        prompt = template_keys({ranking.TEMPLATE: self.question.prompt})
        return {**keys, **prompt, f"{KEY}s": list(names)}


def refuse_unrunnable(config: Config) -> None:
    for key, value, reason in _UNRUNNABLE:
        if config.get(key) == value:
            config.refuse(key, reason)


def read_head(folder: Folder, config: Config, card: Card) -> Head:
    modules = read_modules(folder)
    pooling = pooling_type(modules)
    if is_classifier(config):
        if len(modules.chain) > 1:
            config.refuse("architectures", f"{LIST} puts other modules in place of the classifier")
        require_task(modules, "sequence-classification")
        require(modules.text, "modality_config.message")  # it would use the chat template
        return Head(modules, None, None, is_classifier=True)
    question = ranking.find_question(folder, modules, config, card)
    require_task(modules, "text-generation" if question else "feature-extraction")
    return Head(modules, ranking.RANK if question else pooling, question, is_classifier=False)

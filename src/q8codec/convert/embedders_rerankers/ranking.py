"""Rerankers: language models that answer yes or no, and classifiers with one score."""

import re
from typing import NamedTuple

from q8codec.convert.card import CARD, Card
from q8codec.convert.config import Config
from q8codec.convert.embedders_rerankers.messages import pattern_of
from q8codec.convert.embedders_rerankers.modules import Modules
from q8codec.convert.families.bert import NO_SEGMENTS
from q8codec.convert.tokenizer.gathering import Tokenizer, read_tokenizer
from q8codec.convert.tokenizer.reading import read_settings
from q8codec.convert.tokenizer.schema import PostProcessor, TokenizerConfig
from q8codec.convert.tokenizer.templates import DEFAULT, KEY, read_templates
from q8codec.errors import DataError
from q8codec.storage.folders import Folder

RANK = 4  # llama_pooling_type
TEMPLATE = "rerank"  # the name under which llama-server looks for its prompt
TEMPLATE_KEY = f"{KEY}.{TEMPLATE}"
_SLOTS = {"query": "{query}", "document": "{document}"}
_QWEN3_RERANKER = re.compile(r"qwen3[-_ ]?reranker", re.I)
_QWEN3_HEADING = re.compile(r"^# Qwen3-Reranker", re.I | re.M)
# Qwen3-Reranker was trained on this prompt. Its first release has it only in the model card.
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN3_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and"
    ' the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    f"<|im_start|>user\n<Instruct>: {_QWEN3_INSTRUCTION}\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


class Question(NamedTuple):
    """What a language model is asked about a query and a document."""

    prompt: str  # with {query} and {document}
    yes: int
    no: int


def _names(folder: Folder, config: Config, card: Card) -> list[str]:
    """Of the model, and of those that it was made from."""
    bases = [name for key, name in card.keys.items() if re.fullmatch(r".*base_model.*name", key)]
    saved_from = str(config.get("_name_or_path")).rpartition("/")[2]
    return [*(layer.title for layer in folder.layers), saved_from, *bases]


def _is_named_qwen3_reranker(folder: Folder, config: Config, card: Card) -> bool:
    """Its config.json is that of any Qwen3."""
    if any(map(_QWEN3_RERANKER.search, _names(folder, config, card))):
        return True
    if folder.expects(CARD):
        folder.fetch(CARD)  # the card decides, so it must be within reach
    return bool(_QWEN3_HEADING.search(card.text))


def looks_like_reranker(folder: Folder, config: Config, card: Card) -> bool:
    is_tagged = "text-ranking" in card.keys.get("general.tags", ())
    return is_tagged or any("rerank" in name.lower() for name in _names(folder, config, card))


def _has_template_for_pairs(folder: Folder) -> bool:
    config = read_settings(folder, "tokenizer_config.json", TokenizerConfig)
    template = read_templates(folder, config).get(DEFAULT, "")
    # A template for chats may name these too, as fields of a tool's call or of a search result.
    is_for_chats = re.search(r"""["']user["']""", template)
    return not is_for_chats and all(re.search(f"[\"']{role}[\"']", template) for role in _SLOTS)


def _own_prompt(tokenizer: Tokenizer, modules: Modules) -> str:
    if prompt := pattern_of(tokenizer, modules, _SLOTS, modules.default_prompt):
        return prompt
    raise DataError(
        "the chat template changes or drops the query or the document, and llama-server can only"
        " put them into a prompt unchanged; give the model a template that does that"
    )


def _usual_answers(tokenizer: Tokenizer) -> tuple[int, int]:
    yes, no = tokenizer.id_of("yes"), tokenizer.id_of("no")
    if yes is None or no is None:
        raise DataError(
            'the model is a Qwen3-Reranker, but its tokenizer lacks "yes" or "no"; use the'
            " tokenizer that it was trained with"
        )
    return yes, no


def _stated_question(folder: Folder, modules: Modules, config: Config, score: Config) -> Question:
    if config.get("model_type") != "qwen3":
        raise DataError(
            "the model ranks by the logits of its answers (LogitScore), which llama.cpp does only"
            " for Qwen3; use Sentence Transformers' CrossEncoder for this model"
        )
    if not modules.takes_messages:
        modules.text.refuse("modality_config.message", "llama-server needs a prompt for each pair")
    last = config.count("vocab_size") - 1
    yes, no = (score.count(f"{key}_token_id", least=0, most=last) for key in ("true", "false"))
    if yes == no:
        score.refuse("false_token_id", "it must differ from true_token_id")
    return Question(_own_prompt(read_tokenizer(folder), modules), yes, no)


def find_question(folder: Folder, modules: Modules, config: Config, card: Card) -> Question | None:
    """None unless the model is a reranker that answers yes or no."""
    if scores := modules.of_kind("LogitScore"):
        return _stated_question(folder, modules, config, scores[0].settings)
    if config.get("model_type") != "qwen3" or modules.of_kind("Pooling"):
        return None
    has_own_prompt = _has_template_for_pairs(folder)
    if not (has_own_prompt or _is_named_qwen3_reranker(folder, config, card)):
        return None
    tokenizer = read_tokenizer(folder)
    usual = _QWEN3_PROMPT.replace(_QWEN3_INSTRUCTION, modules.default_prompt or _QWEN3_INSTRUCTION)
    prompt = _own_prompt(tokenizer, modules) if has_own_prompt else usual
    return Question(prompt, *_usual_answers(tokenizer))


def _marks_segments(processor: PostProcessor) -> bool:
    parts = [part for piece in processor.pair for part in piece.values()]
    marks = processor.type == "BertProcessing" or any(part.type_id for part in parts)
    return marks or any(map(_marks_segments, processor.processors))


def require_one_segment(folder: Folder, config: Config) -> None:
    """llama.cpp gives every token of a pair the segment id 0."""
    if config.count("type_vocab_size") == 1:
        return
    described = read_tokenizer(folder).json
    if described and described.post_processor and _marks_segments(described.post_processor):
        config.refuse("type_vocab_size", NO_SEGMENTS)

"""The tokens that tokenizer.json's post-processor puts around a text, or around a pair of them."""

from q8codec.convert.tokenizer.schema import PostProcessor
from q8codec.errors import DamagedFileError, DataError


def frame(processor: PostProcessor | None, texts: int) -> list[list[int]]:
    """The ids before, between and after one text or two."""
    match processor:
        case None | PostProcessor(type="ByteLevel"):
            return [[] for _ in range(texts + 1)]
        case PostProcessor(type="BertProcessing", cls=(_, cls), sep=(_, sep)):
            return [[cls], [sep]] if texts == 1 else [[cls], [sep], [sep]]
        case PostProcessor(type="RobertaProcessing", cls=(_, cls), sep=(_, sep)):
            return [[cls], [sep]] if texts == 1 else [[cls], [sep, sep], [sep]]
        case PostProcessor(type="Sequence"):
            # The order within a gap is of no use: two steps that add to one gap are refused.
            frames = [frame(inner, texts) for inner in processor.processors]
            return [[id for each in frames for id in each[gap]] for gap in range(texts + 1)]
        case PostProcessor(type="TemplateProcessing"):
            return _frame_of_template(processor, texts)
    raise DataError(
        f"llama.cpp has nothing like tokenizer.json's post_processor {processor.type!r:.80}. "
        "Use a TemplateProcessing"
    )


def _frame_of_template(processor: PostProcessor, texts: int) -> list[list[int]]:
    gaps: list[list[int]] = [[]]
    order = []
    for part in processor.single if texts == 1 else processor.pair:
        token = part.get("SpecialToken")
        if token is None:
            order += [text.id for text in part.values()]
            gaps.append([])
        elif token.id in processor.special_tokens:
            gaps[-1] += processor.special_tokens[token.id].ids
        else:
            raise DamagedFileError(
                f"tokenizer.json's post_processor has no id for {token.id!r:.80}"
            )
    if order != ["A", "B"][:texts] or len(gaps) != texts + 1:
        raise DamagedFileError(
            "tokenizer.json's post_processor must hold each text exactly once, and in order"
        )
    return gaps

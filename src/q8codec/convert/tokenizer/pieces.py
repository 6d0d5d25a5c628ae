"""tokenizer.model: SentencePiece's own file."""

from pathlib import Path
from typing import NamedTuple

from q8codec.convert.tokenizer.reading import parsing, read_bytes
from q8codec.errors import DamagedFileError, DataError


class Pieces(NamedTuple):
    texts: list[str]
    scores: list[float]
    types: list[int]
    adds_prefix: bool
    unsupported: list[str]  # what the model does and llama.cpp does not
    roles: dict[str, int]

    def require_supported(self) -> None:
        if self.unsupported:
            raise DataError(
                f"tokenizer.model uses {' and '.join(self.unsupported)}, which llama.cpp's "
                "SentencePiece tokenizer lacks. Run this model with transformers"
            )


def read_pieces(path: Path) -> Pieces:
    # Imported here, because most models have no such file and the import takes 40 ms.
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

    with parsing(path.name):
        try:
            model = ModelProto.FromString(read_bytes(path))
        except DecodeError:
            model = ModelProto()
        texts = [piece.piece for piece in model.pieces]
        # protobuf gives bytes for a string that is not UTF-8.
        if set(map(type, texts)) != {str} or not model.HasField("normalizer_spec"):
            raise DamagedFileError(
                "not a whole SentencePiece model. Fetch it again, or put the model's "
                "tokenizer.json in its place"
            )
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    algorithm = TrainerSpec.ModelType.Name(trainer.model_type)
    features = {
        f"the {algorithm} algorithm": algorithm != "BPE",
        f"the normalization {normalizer.name!r:.40}": normalizer.precompiled_charsmap,
        "remove_extra_whitespaces": normalizer.remove_extra_whitespaces,
        "unescaped spaces": not normalizer.escape_whitespaces,
        "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
        "an unknown token in place of byte_fallback": not trainer.byte_fallback,
    }
    return Pieces(
        texts,
        [piece.score for piece in model.pieces],
        [piece.type for piece in model.pieces],
        normalizer.add_dummy_prefix,
        [feature for feature, is_used in features.items() if is_used],
        {role: getattr(trainer, f"{role}_id") for role in ("bos", "eos", "unk", "pad")},
    )

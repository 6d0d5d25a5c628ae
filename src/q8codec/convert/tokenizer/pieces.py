"""tokenizer.model: SentencePiece's own file."""

from collections.abc import Iterator

import numpy as np

from q8codec.errors import DamagedFileError
from q8codec.storage.json_files import FILE_BYTES, read_whole
from q8codec.storage.stores import InputFile


class Pieces:
    def __init__(self, file: InputFile) -> None:
        # Imported here, because most models have no such file and need not wait for it.
        from google.protobuf.message import DecodeError
        from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

        path = file.path
        try:
            model = ModelProto.FromString(read_whole(file, FILE_BYTES))
        except (DecodeError, UnicodeError):
            model = ModelProto()
        # The normalizer comes last, so a file that was cut between two pieces lacks it.
        if not model.pieces or not model.HasField("normalizer_spec"):
            raise DamagedFileError(
                f"{path} is not a whole SentencePiece model. Fetch it again, or put the model's "
                "tokenizer.json in its place"
            )
        self._path, self._pieces = path, model.pieces
        self.scores = np.fromiter((piece.score for piece in model.pieces), np.float32)
        self.types = np.fromiter((piece.type for piece in model.pieces), np.int32)

        trainer, normalizer = model.trainer_spec, model.normalizer_spec
        self.adds_prefix: bool = normalizer.add_dummy_prefix
        self.roles = {role: getattr(trainer, f"{role}_id") for role in ("bos", "eos", "unk", "pad")}
        algorithm = TrainerSpec.ModelType.Name(trainer.model_type)
        features = {
            f"the {algorithm} algorithm": algorithm != "BPE",
            f"the normalization {normalizer.name!r:.40}": normalizer.precompiled_charsmap,
            "remove_extra_whitespaces": normalizer.remove_extra_whitespaces,
            "unescaped spaces": not normalizer.escape_whitespaces,
            "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
            "an unknown token in place of byte_fallback": not trainer.byte_fallback,
        }
        self.unsupported = [feature for feature, is_used in features.items() if is_used]

    def texts(self) -> Iterator[str]:
        for id, piece in enumerate(self._pieces):
            text = piece.piece  # protobuf gives bytes for a string that is not UTF-8
            if not text or not isinstance(text, str):
                raise DamagedFileError(f"{self._path} is damaged: piece {id:,} is {text!r:.80}")
            yield text

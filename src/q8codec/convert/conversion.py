"""A Hugging Face checkpoint as llama.cpp would run it: with its names, keys and tokenizer."""

from q8codec.convert.adapters.folder import description_of
from q8codec.convert.adapters.merging import open_merged
from q8codec.convert.advice import advice_on
from q8codec.convert.description import Description, refuse_adapter
from q8codec.convert.embedders_rerankers.modules import with_dense_layers
from q8codec.convert.metadata import hyperparameters, sampling_defaults
from q8codec.convert.size import size_label
from q8codec.convert.tensors import blaming_mlx, has_draft_layer, renamed
from q8codec.errors import DataError
from q8codec.files.gguf.schema import ARCHITECTURE_KEY
from q8codec.files.opening import closing_on_error
from q8codec.files.source import Source
from q8codec.storage.identify import Format
from q8codec.storage.locating import Location


def converted(
    described: Description, checkpoint: Source, *, draft: bool = True, with_tokenizer: bool = True
) -> Source:
    """What `convert` writes, and so what `verify` expects. It has none of the checkpoint's keys."""
    folder, family, config = described.folder, described.family, described.config
    if checkpoint.format != Format.SAFETENSORS:
        raise DataError(
            f"{checkpoint.place} is {checkpoint.format}, not safetensors; use `q8 quantize`"
        )
    if any(".lora_A." in name for name in checkpoint.tensors):  # some trainers add a config.json
        refuse_adapter(checkpoint.place)
    checkpoint = with_dense_layers(checkpoint, described.head.modules, folder)
    config = config.changed({"draft_layers": int(draft and has_draft_layer(family, checkpoint))})
    with blaming_mlx(family, checkpoint):
        model = renamed(family, config, checkpoint)
    keys = {
        ARCHITECTURE_KEY: family.architecture,
        "general.type": "model",
        **sampling_defaults(folder),
        "general.size_label": size_label(folder.title, model.tensors),
        **described.card.keys,
        **hyperparameters(family, config),
        **(described.tokenizer.metadata if with_tokenizer else {}),
    }
    return model.changed(metadata=keys, is_converted=True)


def open_converted(location: Location, *, draft: bool = True) -> Source:
    with closing_on_error(location):
        described = description_of(location.folder, location.place)
        # Whatever the small files can refuse is refused before the weights are downloaded.
        hyperparameters(described.family, described.config)
        sampling_defaults(location.folder)
        _ = described.tokenizer
        model = converted(described, open_merged(location), draft=draft)
        return model.changed(notes=advice_on(described, model.metadata))

"""Opens a model for work that takes its tensors to be weights."""

from q8codec.files.opening import closing_on_error, open_model
from q8codec.files.quantized import refuse_quantized_config, refuse_quantized_tensors
from q8codec.files.source import Source
from q8codec.phrases import some_of
from q8codec.storage.folders import Folder
from q8codec.storage.identify import Format
from q8codec.storage.locating import Location, locate
from q8codec.storage.shards import is_index_name
from q8codec.storage.stores import PathLike
from q8codec.storage.weights import ADAPTER, CONFIG, adapters_in
from q8codec.transforms.fp8 import apply_scales


def adapter_notes(folder: Folder) -> list[str]:
    """A fine-tune that was saved into its base's folder must not be lost unnoticed."""
    adapters = adapters_in(folder) if folder.has(CONFIG) else []
    places = list(dict.fromkeys(folder.place(name.rpartition("/")[0]) for name in adapters))
    note = (
        f"left out the adapter in {some_of(places, 3, str)}, so these are the weights without its"
        " fine-tune; to merge it, give `q8 convert` that folder"
    )
    return [note] if places else []


def open_weights(
    address: PathLike | Location, *, is_base: bool = False, remote: bool = False
) -> Source:
    """As `open_model`, with the scales of FP8 weights applied.

    A note tells of any adapter beside them, unless they are the base that one is merged into.

    Raises:
        DataError: The source is a GPTQ, AWQ, MLX or similar checkpoint. GGUF and FP8 pass.
    """
    location = locate(address, remote=remote)
    with closing_on_error(location):
        name = location.model_name()
        # The config comes first, as it can save downloading the weights.
        if name.lower().endswith(".safetensors") or is_index_name(name):
            refuse_quantized_config(location.folder, location.place)
        source = open_model(location)
        if source.format != Format.GGUF:
            refuse_quantized_tensors(source.tensors, source.place)
        if source.format == Format.SAFETENSORS and not (is_base or name == ADAPTER):
            source = source.changed(notes=adapter_notes(location.folder))
        return apply_scales(source)

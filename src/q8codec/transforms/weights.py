"""Opens a model for work that takes its tensors to be weights."""

from q8codec.files.opening import closing_on_error, open_model
from q8codec.files.quantized import refuse_quantized_config, refuse_quantized_tensors
from q8codec.files.source import Source
from q8codec.storage.identify import Format
from q8codec.storage.locating import Location, locate
from q8codec.storage.shards import is_index_name
from q8codec.storage.stores import PathLike
from q8codec.transforms.fp8 import apply_scales


def open_weights(address: PathLike | Location) -> Source:
    """As `open_model`, with the scales of FP8 weights applied.

    Raises:
        DataError: The source is a GPTQ, AWQ, MLX or similar checkpoint. GGUF and FP8 pass.
    """
    location = locate(address)
    with closing_on_error(location):
        name = location.model_name()
        # The config comes first, as it can save downloading the weights.
        if name.lower().endswith(".safetensors") or is_index_name(name):
            refuse_quantized_config(location.folder, location.place)
        source = open_model(location)
        if source.format != Format.GGUF:
            refuse_quantized_tensors(source.tensors, source.place)
        return apply_scales(source)

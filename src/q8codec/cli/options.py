"""Options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

CHECK_FAILED, COULD_NOT_RUN = 1, 2

_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _together(*options: _Decorator) -> _Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _pairs(_context: object, _parameter: object, words: tuple[str, ...]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals:
            raise click.BadParameter(f"{word!r} has no = between the key and its value")
        if key in pairs:
            raise click.BadParameter(f"the key {key!r} is set more than once")
        pairs[key] = value
    return pairs


def _spelled_pairs(context: object, parameter: object, words: tuple[str, ...]) -> dict[str, str]:
    if not words:
        return {}
    from q8codec.llama_cpp.key_types import Spelled

    return {key: Spelled(text) for key, text in _pairs(context, parameter, words).items()}


def _tensor_types(_context: object, _parameter: object, words: tuple[str, ...]) -> dict[str, str]:
    from q8codec.recipes.overrides import split_tensor_type

    types: dict[str, str] = {}
    for word in words:
        types.setdefault(*split_tensor_type(word))
    return types


force = click.option("--force", "-f", is_flag=True, help="Replace an existing output.")
as_json = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
base = click.option(
    "--base",
    metavar="SOURCE",
    help="The model that a LoRA adapter was trained on, in place of the one that it names.",
)
remote = click.option(
    "--remote",
    is_flag=True,
    help="Stream weights from Hugging Face, and leave none in the cache.",
)
threads = click.option(
    "--threads",
    type=int,
    metavar="N",
    help="The number of threads. By default, up to 8, or every core where scales are searched.",
)
dry_run = click.option(
    "--dry-run", is_flag=True, help="Say what would be written, and write nothing."
)
every_tensor = click.option("--all", "everything", is_flag=True, help="List every tensor.")
keep = click.option(
    "--keep",
    multiple=True,
    metavar="PATTERN",
    help="Leave matching tensors unquantized, such as 'blk.0.*'. May be repeated.",
)
split_size = click.option(
    "--split-size", metavar="SIZE", help="Write shards of at most this size, such as 45G or 500M."
)
method = click.option(
    "--method",
    type=click.Choice(["reference", "refined"]),
    help="reference, the default, gives llama.cpp's bytes; refined gives Q8_0 with less error.",
)
imatrix = click.option(
    "--imatrix",
    metavar="FILE",
    help="An importance matrix from llama-imatrix, which keeps the model closer to its source.",
)
dtype = click.option(
    "--dtype",
    type=click.Choice(
        ["f32", "f16", "bf16", "float32", "float16", "bfloat16"], case_sensitive=False
    ),
    metavar="f32|f16|bf16",
    default="f32",
    show_default=True,
    help="The type of the decoded values.",
)

writing = _together(dry_run, threads, force, as_json)
writing_a_model = _together(split_size, writing)
keys = _together(
    click.option(
        "--set",
        multiple=True,
        callback=_spelled_pairs,
        metavar="KEY=VALUE",
        help="Set a key. Write an array as JSON. KEY:TYPE=VALUE chooses the type of a new key.",
    ),
    click.option(
        "--set-file",
        multiple=True,
        callback=_pairs,
        metavar="KEY=PATH",
        help="Set a key to the text of a file, such as a chat template.",
    ),
)
recipe = _together(
    imatrix,
    click.option(
        "--balance",
        is_flag=True,
        help="Even out the large channels by --imatrix: less error in a file of the same size.",
    ),
    method,
    keep,
    click.option(
        "--like", metavar="GGUF", help="Give each tensor the type that it has in this GGUF."
    ),
    click.option("--pure", is_flag=True, help="Give every matrix the mix's main type."),
    click.option("--output-tensor-type", metavar="TYPE", help="The type of the output layer."),
    click.option("--token-embedding-type", metavar="TYPE", help="The type of the embedding."),
    click.option(
        "--tensor-type",
        "tensor_types",
        multiple=True,
        callback=_tensor_types,
        metavar="REGEX=TYPE",
        help="The type of matching tensors, such as attn_v=q8_0. May be repeated.",
    ),
    click.option(
        "--tensor-type-file", metavar="FILE", help="Read REGEX=TYPE words from this file."
    ),
    keys,
    click.option(
        "--override-kv",
        multiple=True,
        metavar="KEY=TYPE:VALUE",
        help="Set a key as llama-quantize does. TYPE is int, float, bool or str.",
    ),
)

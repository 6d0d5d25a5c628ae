"""Uniform integer schemes beside the real GGML types, on your own weights. See spec/schemes.md."""

from q8codec.lab.comparison import Result, compare, default_schemes
from q8codec.lab.costs import Storage, storage
from q8codec.lab.nibbles import pack_nibbles, unpack_nibbles
from q8codec.lab.page import render_page
from q8codec.lab.plain import dequantize, dequantize_blocked, quantize, quantize_blocked
from q8codec.lab.quantizer import Collision, Quantized, apply, collisions
from q8codec.lab.ranking import Ranked, rank_tensors
from q8codec.lab.scheme import Scheme
from q8codec.lab.tracing import Trace, trace

__all__ = [
    "Collision",
    "Quantized",
    "Ranked",
    "Result",
    "Scheme",
    "Storage",
    "Trace",
    "apply",
    "collisions",
    "compare",
    "default_schemes",
    "dequantize",
    "dequantize_blocked",
    "pack_nibbles",
    "quantize",
    "quantize_blocked",
    "rank_tensors",
    "render_page",
    "storage",
    "trace",
    "unpack_nibbles",
]

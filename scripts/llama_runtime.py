"""Runs a GGUF file in llama.cpp, for tests: tokens, logits, embeddings and greedy generation.

    with Model("smol.gguf") as model:
        print(model.text(model.generate(model.tokenize("The capital of France is"), 8)))

`build` is "newer" (compiled by install_peers.sh) or "b9222". One process can use both.
`opened` also takes "b8224".
"""

import ctypes
import functools
import multiprocessing
import os
from contextlib import closing, contextmanager
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int32, c_size_t, c_void_p
from multiprocessing.managers import BaseManager

import numpy as np

from llama_cpp import installed

LIBRARIES = {"b8224": "older/lib", "b9222": "llama/lib", "newer": "native/bin"}
BUILDS = ("b9222", "newer")  # which know every family
OLDER = "b8224"
POOLING_OF_THE_FILE, NO_POOLING, RANK = -1, 0, 4
FLOAT32 = 0
FRAMING = ("bos", "eos", "sep")
WARNING = 3  # ggml's log level

# The members of llama.h's two structures of parameters, up to the last one that is set here.
# A name that ends in + is only in the newer build, and one that ends in - only in the other two.
MODEL_PARAMETERS = (
    (c_void_p, "devices tensor_buft_overrides"),
    (c_int32, "n_gpu_layers split_mode load_mode+ lazy_mode+ main_gpu"),
    (c_void_p, "tensor_split progress_callback progress_callback_user_data kv_overrides"),
    (c_bool, "vocab_only"),
)
CONTEXT_PARAMETERS = (
    (c_int32, "n_ctx n_batch n_ubatch n_seq_max n_rs_seq n_outputs_max+ n_outputs_max_per_seq+"),
    (c_int32, "n_threads n_threads_batch ctx_type rope_scaling_type pooling_type attention_type"),
    (c_int32, "flash_attn_type"),
    (c_float, "rope_freq_base rope_freq_scale"),
    (c_float, "yarn_ext_factor yarn_attn_factor yarn_beta_fast yarn_beta_slow"),
    (c_int32, "yarn_orig_ctx"),
    (c_float, "defrag_thold-"),
    (c_void_p, "cb_eval cb_eval_user_data"),
    (c_int32, "type_k type_v"),
    (c_size_t, "moe_cache_size+"),
    (c_float, "moe_cache_cpu_share+"),
    (c_void_p, "abort_callback abort_callback_data"),
    (c_bool, "embeddings"),
)
AFTER_OLDER = ("n_rs_seq", "ctx_type")


class _Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        *((name, c_void_p) for name in ("token", "embd", "pos", "n_seq_id", "seq_id", "logits")),
    )


def _parameters(members, build):
    absent = "-" if build == "newer" else "+"
    fields = [
        (name.rstrip("+-"), kind)
        for kind, names in members
        for name in names.split()
        if not name.endswith(absent) and not (build == OLDER and name in AFTER_OLDER)
    ]
    later_members = ("rest", ctypes.c_char * 256)  # which keep llama.cpp's defaults
    return type("Parameters", (ctypes.Structure,), {"_fields_": [*fields, later_members]})


_complaints = []


@ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)
def _log(level, text, _):
    if level >= WARNING:
        _complaints.append(text.decode(errors="replace"))


@functools.cache
def _library(build):
    llama = ctypes.CDLL(str(installed(f"{LIBRARIES[build]}/libllama.so")))
    of_model = _parameters(MODEL_PARAMETERS, build)
    of_context = _parameters(CONTEXT_PARAMETERS, build)
    handle, floats = c_void_p, POINTER(c_float)
    for name, (result, *arguments) in {
        "model_default_params": (of_model,),
        "model_load_from_file": (handle, c_char_p, of_model),
        "model_free": (None, handle),
        "model_get_vocab": (handle, handle),
        "model_n_embd_out": (c_int32, handle),
        "model_cls_label": (c_char_p, handle, c_int32),
        "model_chat_template": (c_char_p, handle, c_char_p),
        "vocab_n_tokens": (c_int32, handle),
        **{f"vocab_{role}": (c_int32, handle) for role in FRAMING},
        **{f"vocab_get_add_{role}": (c_bool, handle) for role in FRAMING},
        "vocab_is_eog": (c_bool, handle, c_int32),
        "tokenize": (c_int32, handle, c_char_p, c_int32, c_void_p, c_int32, c_bool, c_bool),
        "detokenize": (c_int32, handle, c_void_p, c_int32, c_char_p, c_int32, c_bool, c_bool),
        "context_default_params": (of_context,),
        "init_from_model": (handle, handle, of_context),
        "free": (None, handle),
        "adapter_lora_init": (handle, handle, c_char_p),
        "set_adapters_lora": (c_int32, handle, POINTER(handle), ctypes.c_size_t, floats),
        "decode": (c_int32, handle, _Batch),
        "pooling_type": (c_int32, handle),
        "get_logits": (floats, handle),
        "get_embeddings": (floats, handle),
        "get_embeddings_seq": (floats, handle, c_int32),
    }.items():
        function = getattr(llama, f"llama_{name}")
        function.restype, function.argtypes = result, arguments
    llama.llama_log_set(_log, None)
    llama.llama_backend_init()
    return llama


def _failure(what):
    return RuntimeError(f"llama.cpp could not {what}:\n{''.join(_complaints)[-2000:]}")


class Model:
    """A loaded file. `warnings` holds what llama.cpp complained of while it loaded."""

    def __init__(self, path, *, build="newer", vocabulary_only=False, adapter=None):
        self._llama = llama = _library(build)
        parameters = llama.llama_model_default_params()
        parameters.vocab_only, parameters.n_gpu_layers = vocabulary_only, 0
        no_gpu = (c_void_p * 1)()
        parameters.devices = ctypes.addressof(no_gpu)
        _complaints.clear()
        self._model = llama.llama_model_load_from_file(os.fsencode(path), parameters)
        if not self._model:
            raise _failure(f"load {path}")
        self._adapter = adapter and llama.llama_adapter_lora_init(self._model, os.fsencode(adapter))
        if adapter and not self._adapter:
            raise _failure(f"load {adapter}")
        self.warnings = "".join(_complaints)
        self._vocabulary = llama.llama_model_get_vocab(self._model)
        self.vocabulary_size = llama.llama_vocab_n_tokens(self._vocabulary)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._llama.llama_model_free(self._model)

    def tokenize(self, text, *, add_special=True, parse_special=True):
        data = text.encode()
        tokens = np.empty(3 * len(data) + 8, np.int32)  # a space can become three byte tokens
        room = (tokens.ctypes.data, tokens.size)
        count = self._llama.llama_tokenize(
            self._vocabulary, data, len(data), *room, add_special, parse_special
        )
        if count < 0:
            raise _failure(f"tokenize {text!r}")
        return tokens[:count].tolist()

    def tokenize_pair(self, query, document):
        """As llama-server does for a reranker that has no template."""
        bos, eos, sep = (
            [getattr(self._llama, f"llama_vocab_{role}")(self._vocabulary)]
            * getattr(self._llama, f"llama_vocab_get_add_{role}")(self._vocabulary)
            for role in FRAMING
        )
        bare = functools.partial(self.tokenize, add_special=False, parse_special=False)
        return bos + bare(query) + eos + sep + bare(document) + eos

    def text(self, tokens, *, show_special=True):
        tokens = np.array(tokens, np.int32)
        write = functools.partial(
            self._llama.llama_detokenize, self._vocabulary, tokens.ctypes.data, tokens.size
        )
        text = ctypes.create_string_buffer(abs(write(None, 0, False, show_special)))
        length = write(text, len(text), False, show_special)
        return text.raw[:length].decode(errors="replace")

    def ends_generation(self, token):
        return self._llama.llama_vocab_is_eog(self._vocabulary, token)

    def chat_template(self, name=None):
        template = self._llama.llama_model_chat_template(self._model, name and name.encode())
        return template and template.decode()

    def logits(self, tokens, *, context_length=0):
        """One row for each token. A long `context_length` selects LongRoPE's long factors."""
        with self._context(len(tokens), context_length) as context:
            return self._logits(context, tokens)

    def embeddings(self, tokens, *, pooled=True):
        """The vector that the file's pooling gives, not normalized; or one row for each token.

        A reranker's vector is its score alone.
        """
        llama, width = self._llama, self._llama.llama_model_n_embd_out(self._model)
        pooling = POOLING_OF_THE_FILE if pooled else NO_POOLING
        if pooled and llama.llama_model_cls_label(self._model, 0):
            pooling, width = RANK, 1
        with self._context(len(tokens), embeddings=True, pooling_type=pooling) as context:
            self._run(context, tokens)
            if not pooled:
                return _copy(llama.llama_get_embeddings(context), len(tokens), width)
            if llama.llama_pooling_type(context) == NO_POOLING:
                raise _failure("pool, for the file names no pooling")
            return _copy(llama.llama_get_embeddings_seq(context, 0), width)

    def generate(self, tokens, most):
        """The likeliest next tokens, up to `most` of them, without the one that ends the reply."""
        reply = []
        with self._context(len(tokens) + most) as context:
            while len(reply) < most:
                token = int(self._logits(context, reply[-1:] or tokens)[-1].argmax())
                if self.ends_generation(token):
                    break
                reply.append(token)
        return reply

    @contextmanager
    def _context(self, tokens, context_length=0, **chosen):
        parameters = self._llama.llama_context_default_params()
        parameters.n_ctx = max(tokens, context_length)
        parameters.n_batch = parameters.n_ubatch = max(tokens, 32)
        parameters.n_threads = parameters.n_threads_batch = 1
        # Attention in float32, so that a difference from transformers is the file's.
        parameters.type_k = parameters.type_v = FLOAT32
        parameters.flash_attn_type = 0
        for name, value in chosen.items():
            setattr(parameters, name, value)
        context = self._llama.llama_init_from_model(self._model, parameters)
        if not context:
            raise _failure("make a context")
        if self._adapter:
            self._llama.llama_set_adapters_lora(context, c_void_p(self._adapter), 1, c_float(1))
        try:
            yield context
        finally:
            self._llama.llama_free(context)

    def _run(self, context, tokens):
        tokens, wanted = np.array(tokens, np.int32), np.ones(len(tokens), np.int8)
        batch = _Batch(tokens.size, token=tokens.ctypes.data, logits=wanted.ctypes.data)
        if self._llama.llama_decode(context, batch):
            raise _failure("run the model")

    def _logits(self, context, tokens):
        self._run(context, tokens)
        return _copy(self._llama.llama_get_logits(context), len(tokens), self.vocabulary_size)


def _copy(floats, *shape):
    return np.ctypeslib.as_array(floats, shape).copy()


class _OlderProcess(BaseManager):
    """b8224's libraries have the names of b9222's, so one process would mix them up."""


_OlderProcess.register("Model", Model)


@functools.cache
def _older_process():
    process = _OlderProcess(ctx=multiprocessing.get_context("spawn"))
    process.start()
    return process


def opened(path, *, build, **options):
    """A `Model` for a `with` block, in any build. In b8224 it has its methods only."""
    open_model = _older_process().Model if build == OLDER else Model
    return closing(open_model(path, build=build, **options))

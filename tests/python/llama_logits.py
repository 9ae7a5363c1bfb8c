"""llama_logits.py PREFIX MODEL.gguf TOKENS.npy OUT.npy: the logits that llama.cpp gives for each window.

It runs as a program of its own, since llama.cpp brings its own OpenMP and aborts on what it does not like.
"""

import ctypes
import sys

import numpy as np


class Settings(ctypes.Structure):
    """Room for either of llama.h's structs of settings. The one for a context starts with these two."""

    _fields_ = [("n_ctx", ctypes.c_uint32), ("n_batch", ctypes.c_uint32), ("rest", ctypes.c_uint64 * 64)]


class Batch(ctypes.Structure):
    _fields_ = [
        ("n_tokens", ctypes.c_int32),
        *[(name, ctypes.c_void_p) for name in ("token", "embd", "pos", "n_seq_id", "seq_id", "logits")],
    ]


def main() -> None:
    prefix, path, tokens, output = sys.argv[1:]
    llama = ctypes.CDLL(f"{prefix}/lib/libllama.so")

    def call(name: str, result: type | None, *arguments: object):
        function = getattr(llama, f"llama_{name}")
        function.restype = result
        value = function(*arguments)
        if result is ctypes.c_void_p and not value:
            sys.exit(f"llama_{name} failed")
        return ctypes.c_void_p(value) if result is ctypes.c_void_p else value

    windows = np.load(tokens).astype(np.int32)
    length = windows.shape[1]
    call("backend_init", None)
    model = call("model_load_from_file", ctypes.c_void_p, path.encode(), call("model_default_params", Settings))
    settings = call("context_default_params", Settings)
    settings.n_ctx = length
    context = call("init_from_model", ctypes.c_void_p, model, settings)
    call("set_n_threads", None, context, 1, 1)
    vocabulary = call("vocab_n_tokens", ctypes.c_int32, call("model_get_vocab", ctypes.c_void_p, model))
    all_logits, wanted = [], np.ones(length, np.int8)
    for window in windows:
        call("memory_clear", None, call("get_memory", ctypes.c_void_p, context), True)
        batch = Batch(n_tokens=length, token=window.ctypes.data, logits=wanted.ctypes.data)
        if call("decode", ctypes.c_int32, context, batch):
            sys.exit("llama_decode failed")
        logits = call("get_logits", ctypes.POINTER(ctypes.c_float), context)
        all_logits.append(np.ctypeslib.as_array(logits, (length, vocabulary)).copy())
    np.save(output, all_logits)


if __name__ == "__main__":
    main()

"""Image embeddings from llama.cpp's libmtmd. It is run as a program, since ggml aborts on a wrong file.

Arguments: the folder of llama.cpp's programs, a model, its mmproj, a picture as .npy, and a file for floats.
"""

import ctypes
import sys
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np

_IMAGE_CHUNK = 1


class Defaults(ctypes.Structure):
    """A struct of settings, whose layout changes often. This is larger than any build's."""

    _fields_ = [("words", c_size_t * 64)]


class Text(ctypes.Structure):
    """Older builds have no length, and take their flags from it. Those change only the text's chunks."""

    _fields_ = [("text", c_char_p), ("length", c_size_t), ("flags", c_bool * 2)]


def main(programs, model_file, projector, picture_file, output):
    found = [*Path(programs).glob("libmtmd.so"), *Path(programs).glob("../lib/libmtmd.so")]
    library, picture = ctypes.CDLL(str(found[0])), np.load(picture_file)

    def call(name, *arguments, returns=c_void_p):
        (function := getattr(library, name)).restype = returns
        result = function(*arguments)
        assert result or returns is not c_void_p, f"{name} failed"
        return c_void_p(result) if returns is c_void_p else result

    call("llama_backend_init", returns=None)
    model = call(
        "llama_model_load_from_file",
        model_file.encode(),
        call("llama_model_default_params", returns=Defaults),
    )
    width, marker = (
        call("llama_model_n_embd_inp", model, returns=c_int),
        call("mtmd_default_marker", returns=c_char_p),
    )
    bitmap = call("mtmd_bitmap_init", picture.shape[1], picture.shape[0], picture.tobytes())
    settings = call("mtmd_context_params_default", returns=Defaults)
    # Flash attention rounds to F16. In every build its switch follows the marker.
    settings.words[list(settings.words).index(call("mtmd_default_marker").value) + 1] &= ~0xFFFFFFFF
    context = call("mtmd_init_from_file", projector.encode(), model, settings)
    chunks, text = call("mtmd_input_chunks_init"), ctypes.byref(Text(marker, len(marker)))
    assert not call("mtmd_tokenize", context, chunks, text, ctypes.byref(bitmap), c_size_t(1), returns=c_int)
    with open(output, "wb") as file:
        for index in range(call("mtmd_input_chunks_size", chunks, returns=c_size_t)):
            chunk = call("mtmd_input_chunks_get", chunks, c_size_t(index))
            if call("mtmd_input_chunk_get_type", chunk, returns=c_int) == _IMAGE_CHUNK:
                assert not call("mtmd_encode_chunk", context, chunk, returns=c_int)
                size = 4 * width * call("mtmd_input_chunk_get_n_tokens", chunk, returns=c_size_t)
                file.write(ctypes.string_at(call("mtmd_get_output_embd", context), size))


if __name__ == "__main__":
    main(*sys.argv[1:])

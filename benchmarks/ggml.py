"""ggml's own encoders and decoders, through ctypes: the peer for benchmarks and the judge for tests."""

import ctypes
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from benchmarks.tools import find_tool
from quantfleet_kernels.formats import Format

_FLOAT_DECODERS = {"F16": "ggml_fp16_to_fp32_row", "BF16": "ggml_bf16_to_fp32_row"}


class Ggml:
    """libggml-base from the llama.cpp installation whose programs are in bin_folder."""

    def __init__(self, bin_folder: Path) -> None:
        folder = (bin_folder / "llama-quantize").resolve().parent.parent / "lib"
        libraries = sorted([*folder.glob("libggml-base.so*"), *folder.glob("libggml-base*.dylib")])
        if not libraries:
            raise FileNotFoundError(f"{folder} has no libggml-base; install llama.cpp from conda-forge.")
        self._library = ctypes.CDLL(str(libraries[0]))
        pointer, count = ctypes.c_void_p, ctypes.c_int64
        self._quantize = self._library.ggml_quantize_chunk
        self._quantize.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
        self._quantize.restype = ctypes.c_size_t

    @classmethod
    def find(cls) -> "Ggml":
        tool = find_tool("llama-quantize")
        if tool is None:
            raise FileNotFoundError("llama.cpp was not found; run bin/test once, or set QUANTFLEET_TOOLS.")
        return cls(tool.parent)

    def encode(
        self, weight: NDArray[np.float32], fmt: Format, importance: NDArray[np.float32] | None = None
    ) -> NDArray[np.uint8]:
        """Return weight [rows, columns] as ggml encodes it on one thread, uint8 [rows, row_bytes]."""
        weight = np.ascontiguousarray(weight, np.float32)
        imatrix = None if importance is None else np.ascontiguousarray(importance, np.float32)
        rows, columns = weight.shape
        if imatrix is None and fmt.codebook:  # Some of these would abort the process.
            imatrix = np.ones(columns, np.float32)
        packed = np.empty((rows, fmt.row_bytes(columns)), np.uint8)
        imatrix_address = None if imatrix is None else imatrix.ctypes.data
        type_id = GGMLQuantizationType[fmt.name]
        self._quantize(type_id, weight.ctypes.data, packed.ctypes.data, 0, rows, columns, imatrix_address)
        return packed

    def decode(self, packed: NDArray[np.uint8], fmt: Format) -> NDArray[np.float32]:
        """Return packed [rows, row_bytes] as float32 [rows, columns], without any tensor scale."""
        packed = np.ascontiguousarray(packed)
        if fmt.name == "F32":
            return packed.view(np.float32)
        rows, row_bytes = packed.shape
        weight = np.empty((rows, row_bytes // fmt.block_bytes * fmt.block_size), np.float32)
        name = _FLOAT_DECODERS.get(fmt.name, f"dequantize_row_{fmt.name.lower().replace('_k', '_K')}")
        decoder = self._library[name]
        decoder.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
        decoder.restype = None
        decoder(packed.ctypes.data, weight.ctypes.data, weight.size)
        return weight

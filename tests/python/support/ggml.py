"""llama.cpp's own quantizer, through the library that its programs on the PATH use."""

import ctypes
import shutil
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

LEGACY_TYPES = ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1"]
SEARCHED_TYPES = ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"]
CODEBOOK_TYPES = ["iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
TERNARY_TYPES = ["tq1_0", "tq2_0"]


def type_named(name: str) -> gguf.GGMLQuantizationType:
    return gguf.GGMLQuantizationType[name.upper()]


@cache
def library() -> ctypes.CDLL:
    program = Path(shutil.which("llama-quantize") or "llama-quantize").resolve(strict=True)
    return ctypes.CDLL(str(program.parent.parent / "lib/libggml-base.so"))


def quantize(weights: Floats, name: str) -> Bytes:
    kind = type_named(name)
    blocks = np.empty(gguf.quant_shape_to_byte_shape(weights.shape, kind), np.uint8)
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (weights, blocks)]
    sizes = [ctypes.c_int64(size) for size in (0, *weights.shape)]
    even = np.ones(weights.shape[1], np.float32)
    needs_importance = library().ggml_quantize_requires_imatrix(int(kind)) & 0xFF
    importance = ctypes.c_void_p(even.ctypes.data) if needs_importance else None
    library().ggml_quantize_chunk(int(kind), *pointers, *sizes, importance)
    return blocks


def scheme_of(name: str) -> str:
    """The scheme that stands for a type in a rule."""
    return "mxfp4_moe" if name == "mxfp4" else name


def write_floats(path: Path, tensors: dict[str, Floats]) -> Path:
    writer = gguf.GGUFWriter(path, "test")
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(path: Path) -> dict[str, gguf.ReaderTensor]:
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

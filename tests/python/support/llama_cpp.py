"""llama.cpp as a reference: its converter, and the logits that its library computes.

Each runs in a process of its own: the library aborts on a model that it cannot run, and the
converter needs a newer `gguf` package than the installed one. None of llama.cpp's programs takes
token ids and writes every position's logits.
"""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

F32 = 0
FLASH_ATTENTION_OFF = 0
# LongRoPE takes its long factors if this exceeds the original context.
CONTEXT = 256


def fields(kind, names):
    return [(name, kind) for name in names.split()]


# These three are laid out as in build 9222's llama.h.
class ModelSettings(ctypes.Structure):
    _fields_ = [("defaults", ctypes.c_uint64 * 9)]


class ContextSettings(ctypes.Structure):
    _fields_ = [
        *fields(ctypes.c_int32, "n_ctx n_batch n_ubatch n_seq_max n_rs_seq n_threads"),
        *fields(ctypes.c_int32, "n_threads_batch ctx_type rope_scaling pooling attention flash"),
        ("rope_and_callback", ctypes.c_uint64 * 6),
        *fields(ctypes.c_int32, "type_k type_v"),
        ("rest", ctypes.c_uint64 * 5),
    ]


class Batch(ctypes.Structure):
    _fields_ = [
        ("n_tokens", ctypes.c_int32),
        *fields(ctypes.c_void_p, "token embd pos n_seq_id seq_id logits"),
    ]


def library():
    program = Path(shutil.which("llama-quantize")).resolve(strict=True)
    llama = ctypes.CDLL(str(program.parent.parent / "lib/libllama.so"))
    pointer = ctypes.c_void_p
    for name, result, *arguments in [
        ("model_default_params", ModelSettings),
        ("context_default_params", ContextSettings),
        ("model_load_from_file", pointer, ctypes.c_char_p, ModelSettings),
        ("init_from_model", pointer, pointer, ContextSettings),
        ("model_get_vocab", pointer, pointer),
        ("vocab_n_tokens", ctypes.c_int32, pointer),
        ("decode", ctypes.c_int32, pointer, Batch),
        ("get_logits", ctypes.POINTER(ctypes.c_float), pointer),
    ]:
        function = getattr(llama, f"llama_{name}")
        function.restype = result
        function.argtypes = arguments
    llama.llama_backend_init()
    return llama


def decode(llama, model, tokens):
    """One sequence's logits, with keys and values in F32."""
    settings = llama.llama_context_default_params()
    settings.n_ctx = settings.n_batch = settings.n_ubatch = CONTEXT
    settings.n_threads = settings.n_threads_batch = 1
    settings.type_k = settings.type_v = F32
    settings.flash = FLASH_ATTENTION_OFF
    context = llama.llama_init_from_model(model, settings)
    assert context
    wanted = np.ones(len(tokens), np.int8)
    batch = Batch(len(tokens), token=tokens.ctypes.data, logits=wanted.ctypes.data)
    assert llama.llama_decode(context, batch) == 0
    size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    return np.ctypeslib.as_array(llama.llama_get_logits(context), (len(tokens), size)).copy()


def write_logits(path, tokens, output):
    llama = library()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    assert model
    np.save(output, [decode(llama, model, sequence) for sequence in np.load(tokens)])


def converter():
    source = os.environ["QUANTD_TEST_LLAMA_SOURCE"]
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import conversion
    import gguf

    return conversion, gguf


def write_projectors(output, *folders):
    conversion, gguf = converter()
    for folder in map(Path, folders):
        settings = conversion.ModelBase.load_hparams(folder, is_mistral_format=False)
        name = conversion.get_model_architecture(settings, conversion.ModelType.MMPROJ)
        model = conversion.get_model_class(name, mmproj=True)
        model(folder, gguf.LlamaFileType.MOSTLY_BF16, Path(output, f"{folder.name}.gguf")).write()


def write_conversions(output, *folders):
    conversion, gguf = converter()
    # It knows a splitter only by a hash of the ids that a released vocabulary gives a text.
    conversion.TextModel.get_vocab_base_pre = lambda *_: "qwen2"
    names = gguf.TensorNameMap.block_mappings_cfg
    for folder in map(Path, folders):
        # An architecture's own names would stay in force for all later models.
        gguf.TensorNameMap.block_mappings_cfg = dict(names)
        settings = conversion.ModelBase.load_hparams(folder, is_mistral_format=False)
        name = conversion.get_model_architecture(settings, conversion.ModelType.TEXT)
        model = conversion.get_model_class(name)
        # It would count a draft layer that the settings name and the file lacks.
        model.no_mtp = not folder.name.endswith("-mtp")
        if name == "DeepseekV32ForCausalLM":
            # It asserts `add_bos_token`, which transformers 5 no longer reads from a folder.
            model.set_vocab = model._set_vocab_gpt2
        # As for a quantized release, matrices that share an input stay apart.
        model._SHARED_INPUT_MERGES = ()
        # transformers gives Qwen4's layers a new name, under which the converter misses them.
        settings = json.loads(json.dumps(settings).replace("indexed_attention", "full_attention"))
        given = {"hparams": settings} if name.startswith("Qwen4") else {}
        path = Path(output, f"{folder.name}.gguf")
        model(folder, gguf.LlamaFileType.ALL_F32, path, **given).write()


def in_own_process(function, *arguments):
    command = [sys.executable, __file__, function.__name__, *arguments]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-1500:]


def logits(path, tokens):
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/tokens.npy", np.ascontiguousarray(tokens, np.int32))
        in_own_process(write_logits, path, f"{folder}/tokens.npy", f"{folder}/logits.npy")
        return np.load(f"{folder}/logits.npy")


def convert(folders, output):
    """Writes OUTPUT/NAME.gguf in F32, for models with a tiny tokenizer."""
    in_own_process(write_conversions, output, *folders)


def convert_towers(folders, output):
    """Writes each model's `mmproj` file as OUTPUT/NAME.gguf, in BF16."""
    in_own_process(write_projectors, output, *folders)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

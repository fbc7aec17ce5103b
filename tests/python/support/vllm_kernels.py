"""Builds models in vLLM on the meta device, to see which kernels it chooses for each card.

Usage: python vllm_kernels.py FOLDER...

It runs in the environment of vllm-requirements.txt, and reads only each folder's `config.json`. It
prints one line of JSON for each card and folder: `card`, `folder`, the `kernels` of the quantized
layers, and the `error` that would keep the model from running, if any. No weights are loaded or
repacked, and no kernel is run.
"""

import contextlib
import functools
import gc
import importlib
import json
import multiprocessing
import sys
import traceback
from pathlib import Path

import torch
import vllm_cards


def kernels_of(method):
    """Returns the classes of the kernels that a layer's scheme or method holds."""
    held = (value if isinstance(value, type) else type(value) for value in vars(method).values())
    return [kind for kind in held if kind.__name__.endswith("Kernel") or "Experts" in kind.__name__]


@functools.cache
def check_humming_group(group_size, capability):
    """Humming checks a group only as it compiles a kernel, which is on the model's first pass."""
    from humming import dtypes
    from humming.config import LayerConfig
    from humming.kernel.humming import HummingKernel

    layer = LayerConfig(
        sm_version=capability,
        shape_n=4096,
        shape_k=4096,
        a_dtype=dtypes.float16,
        b_dtype=dtypes.uint4,
        c_dtype=dtypes.float16,
        bs_dtype=dtypes.float16,
        weight_scale_group_size=group_size,
    )
    HummingKernel.check_scale(layer)


@functools.cache
def check_cutlass_int8(capability):
    """From Hopper on, the library has each card's INT8 kernel under its own name, or raises."""
    library = importlib.import_module("vllm._C_stable_libtorch").__file__
    name = f"cutlass_scaled_mm_sm{capability}_int8"
    if capability >= 90 and name.encode() not in Path(library).read_bytes():
        return f"vLLM's library has no {name}"
    return None


def check_kernel(kernel, method, layer, capability):
    """Raises for what vLLM would find out only on the first pass, or never."""
    if kernel.__name__.startswith("Humming") and getattr(method, "group_size", 0) > 0:
        check_humming_group(method.group_size, capability)
    if kernel.__name__ == "CutlassInt8LinearKernel":
        assert not (lack := check_cutlass_int8(capability)), lack
    if "Experts" in kernel.__name__ and layer.moe_config.has_bias:
        assert kernel._supports_expert_bias(), f"{kernel.__name__} adds no biases"
        assert hasattr(layer, "w13_bias"), f"{type(method).__name__} holds no biases"


def choose(folder, capability):
    from vllm.model_executor.model_loader.utils import initialize_model

    with (
        vllm_cards.configured(folder, skip_tokenizer_init=True, language_model_only=True) as config,
        torch.device("meta"),
    ):
        model = initialize_model(config)
    # vLLM falls back on F32 for a model that overflows F16, on a card without BF16.
    assert config.model_config.dtype != torch.float32, "quantized kernels take only 16-bit floats"
    chosen = set()
    for layer in model.modules():
        method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
        if method is not None and "Unquantized" not in type(method).__name__:
            for kernel in kernels_of(method):
                check_kernel(kernel, method, layer, capability)
                chosen.add(kernel.__name__)
    return sorted(chosen)


def report(card, folders):
    vllm_cards.pretend(card, "meta")
    from vllm.v1.worker.workspace import init_workspace_manager

    # A worker does this first, and some kernels of sparse attention reserve room as they are built.
    init_workspace_manager(torch.device("meta"))
    for folder in folders:
        found = {"card": card, "folder": folder, "kernels": [], "error": None}
        try:
            with contextlib.redirect_stdout(sys.stderr):
                found["kernels"] = choose(folder, vllm_cards.CARDS[card][0])
        except Exception as error:
            found["error"] = "".join(traceback.format_exception(error, limit=-2))
        print(json.dumps(found), flush=True)


def main():
    # These take seconds to import, and ask nothing of the card, so all cards share them.
    for module in ("vllm.engine.arg_utils", "humming.kernel.humming"):
        importlib.import_module(module)
    gc.freeze()
    gc.set_threshold(100_000)
    for card in vllm_cards.CARDS:
        process = multiprocessing.get_context("fork").Process(
            target=report, args=(card, sys.argv[1:])
        )
        process.start()
        process.join()


if __name__ == "__main__":
    main()

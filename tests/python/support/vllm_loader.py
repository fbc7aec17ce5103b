"""Loads folders with vLLM's own configuration, model classes and weight loader, without a GPU.

Usage: python vllm_loader.py [--traceback] FOLDER...

It runs in the environment of vllm-requirements.txt, and prints one line of JSON for each folder:
`folder`, `whole`, `error`, the parameters that were not filled to their last value (`unloaded`),
the stored tensors that nothing read (`unused`), the fused layers whose parts disagree on their
global scale (`unequal`), and the quantization `methods` that vLLM chose.
The exit status is 1 unless every folder loads whole. No model is run.
"""

import argparse
import contextlib
import json
import re
import sys
import traceback
from pathlib import Path

import torch
import vllm_cards
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Every parameter is filled with this byte before loading. Four in a row are taken for a gap, which
# weights make by chance once in 2**32 places.
UNLOADED = 0xA5


class Reads(TorchDispatchMode):
    """Collects the addresses of the storages whose values some operation reads."""

    def __init__(self):
        super().__init__()
        self.addresses = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view:
            self.addresses |= {address(leaf) for leaf in tree_leaves(args) if torch.is_tensor(leaf)}
        return operation(*args, **kwargs or {})


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def expected_parameters(model, has_cache_scales):
    """The parameters that have to come from the files, by name."""
    from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
    from vllm.model_executor.model_loader import default_loader

    expected = {}
    for name, parameter in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        method = getattr(model.get_submodule(owner), "quant_method", None)
        optional = isinstance(method, BaseKVCacheMethod) and leaf.endswith(("scale", "zero_point"))
        optional &= not (has_cache_scales and leaf in ("k_scale", "v_scale"))
        # NVFP4 experts get scales for their inputs even where the inputs stay in 16 bits.
        optional |= getattr(method, "use_a16", False) and leaf.endswith("input_global_scale")
        # No kernel reads the shapes of experts, and gpt-oss's loader takes none.
        optional |= leaf in ("w13_weight_shape", "w2_weight_shape")
        if not optional and leaf not in default_loader._CONFIG_BUILT_PARAMS:
            expected[name] = parameter
    return expected


def raw_bytes(parameter):
    return torch.empty(0, dtype=torch.uint8).set_(parameter.data.untyped_storage())


def has_gap(parameter):
    marked = raw_bytes(parameter) == UNLOADED
    return len(marked) > 0 and bool(marked.unfold(0, min(4, len(marked)), 4).all(1).any())


def has_unequal_scales(name, parameter):
    """vLLM would apply one part's global scale to the others."""
    is_fused = name.endswith((".weight_global_scale", ".w13_weight_global_scale"))
    return is_fused and bool((parameter != parameter[..., :1]).any())


def never_served(name, config):
    """Whether a tensor is one that the main model has no use for."""
    layers = config.num_hidden_layers
    if name.startswith(
        ("mtp.", f"model.layers.{layers}.", f"model.language_model.layers.{layers}.")
    ):
        return True
    reused = re.search(r"language_model\.layers\.(\d+)\.self_attn\.[kv]_", name)
    return bool(reused) and int(reused[1]) >= layers - getattr(config, "num_kv_shared_layers", 0)


def methods(model):
    chosen = (
        getattr(module, "scheme", None) or getattr(module, "quant_method", None)
        for module in model.modules()
    )
    return sorted({type(method).__name__ for method in chosen if method is not None})


def load(config):
    """vLLM's own check passes a parameter of which any part was loaded. This one does not."""
    from vllm.model_executor.model_loader import default_loader
    from vllm.model_executor.model_loader.utils import initialize_model

    model = initialize_model(config)
    expected = expected_parameters(
        model, bool(getattr(config.quant_config, "kv_cache_scheme", None))
    )
    for parameter in expected.values():
        raw_bytes(parameter).fill_(UNLOADED)
    loader = default_loader.DefaultModelLoader(config.load_config)
    found = loader.get_all_weights(config.model_config, model)
    stored = {name: tensor.clone() for name, tensor in found}
    with Reads() as reads:
        loader.get_all_weights = lambda *_: iter(stored.items())
        loader.load_weights(model, config.model_config)
    unread = [name for name, tensor in stored.items() if address(tensor) not in reads.addresses]
    text = config.model_config.hf_text_config
    return {
        "unloaded": [name for name, parameter in expected.items() if has_gap(parameter)],
        "unused": [name for name in unread if not never_served(name, text)],
        "unequal": [name for name in expected if has_unequal_scales(name, expected[name])],
        "methods": methods(model),
    }


def check(folder, show_traceback):
    faults = {"error": None, "unloaded": [], "unused": [], "unequal": []}
    result = {"folder": str(folder), **faults, "methods": []}
    try:
        with vllm_cards.configured(folder) as config:
            result |= load(config)
    except Exception as error:
        result["error"] = f"{type(error).__name__}: {error}"
        if show_traceback:
            traceback.print_exc()
    return result | {"whole": not any(result[fault] for fault in faults)}


def allow_tiny_latent_heads():
    """No attention is computed, so it does not matter that its kernels take only released sizes."""
    from vllm.v1.attention.backends.mla.prefill.flash_attn import FlashAttnPrefillBackend

    FlashAttnPrefillBackend.supports_mla_dimensions = staticmethod(lambda _: True)


def main():
    parser = argparse.ArgumentParser(description="Loads folders with vLLM, without a GPU.")
    parser.add_argument("--traceback", action="store_true")
    parser.add_argument("folders", nargs="+", type=Path)
    arguments = parser.parse_args()
    # Other cards pad the tiny experts in MXFP4, and padding would look like a gap.
    vllm_cards.pretend("H100", "cpu")
    allow_tiny_latent_heads()
    whole = True
    for folder in arguments.folders:
        with contextlib.redirect_stdout(sys.stderr):
            result = check(folder, arguments.traceback)
        print(json.dumps(result), flush=True)
        whole &= result["whole"]
    return 0 if whole else 1


if __name__ == "__main__":
    sys.exit(main())

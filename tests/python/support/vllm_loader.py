"""Loads folders with vLLM's own configuration, model classes and weight loader, without a GPU.

Usage: python vllm_loader.py [--capability 90] [--traceback] FOLDER...

It runs in the environment of vllm-requirements.txt, and prints one line of JSON for each folder:
`folder`, `whole`, `error`, the parameters that were not filled to their last value (`unloaded`),
the stored tensors that nothing read (`unused`), the fused layers whose parts disagree on their
global scale (`unequal`), and the quantization `methods` that vLLM chose.
The exit status is 1 unless every folder loads whole. No model is run.

The Humming kernels, which vLLM comes with, are not installed. It is told that it may choose them.
"""

import argparse
import contextlib
import json
import os
import re
import sys
import tempfile
import traceback
from pathlib import Path
from unittest.mock import patch

# vLLM reads these as it is imported.
os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOGGING_LEVEL="ERROR",
    VLLM_LOGGING_STREAM="ext://sys.stderr",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
)

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm import _custom_ops, distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.quantization.utils import nvfp4_utils
from vllm.model_executor.model_loader import default_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, PlatformEnum
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends import cpu_attn

# Every parameter is filled with this byte before loading. Four in a row are taken for a gap, which
# weights make by chance once in 2**32 places.
UNLOADED = 0xA5


@contextlib.contextmanager
def pretended_card(capability):
    """Answers vLLM's questions about the device as an NVIDIA card would."""
    version = DeviceCapability(*divmod(capability, 10))
    platform = patch.multiple(
        type(current_platform),
        _enum=PlatformEnum.CUDA,
        get_device_capability=staticmethod(lambda device_id=0: version),
        supports_fp8=staticmethod(lambda: capability >= 89),
    )
    kernels = patch.multiple(
        _custom_ops,
        cutlass_scaled_mm_supports_fp8=lambda _: capability >= 89,
        cutlass_scaled_mm_supports_block_fp8=lambda _: capability >= 90,
        cutlass_group_gemm_supported=lambda _: 90 <= capability < 110,
        cutlass_scaled_mm_supports_fp4=lambda _: capability >= 100,
    )
    humming = patch(
        "vllm.model_executor.kernels.linear.mixed_precision.humming.has_humming", lambda: True
    )
    fp4 = patch.object(nvfp4_utils, "cutlass_scaled_mm_supports_fp4", lambda _: capability >= 100)
    with platform, kernels, humming, fp4:
        yield


def choose_kernels_for(capability):
    """Only the choice of kernels sees the card: the rest would try to allocate on it."""
    for owner, name in (
        (compressed_tensors.CompressedTensorsConfig, "get_quant_method"),
        (compressed_tensors.CompressedTensorsLinearMethod, "create_weights"),
        # These refuse experts without a gate on a CPU.
        (FusedMoEConfig, "__post_init__"),
        (UnquantizedFusedMoEMethod, "__init__"),
    ):
        setattr(owner, name, pretended_card(capability)(getattr(owner, name)))
    # No attention is computed, so it does not matter that an FP8 cache on a CPU needs AVX-512.
    cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = staticmethod(lambda _: True)
    cpu_attn._get_attn_isa = lambda *_, **__: "vec"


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


def engine_config(folder):
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    arguments = EngineArgs(
        str(folder),
        enforce_eager=True,
        use_tqdm_on_load=False,
        max_model_len=128,
        # An offloaded table of n-grams would lie in pinned memory, which needs the driver.
        engram_config={"cpu_offload": False} if model_type.startswith("qwen4_exp") else None,
        compilation_config={"custom_ops": ["none"]},
    )
    # vLLM would import each model class in a process of its own, which takes most of a minute.
    in_process = patch("vllm.model_executor.models.registry._run_in_subprocess", lambda run: run())
    with in_process, patch("vllm.triton_utils.HAS_TRITON", True):
        return arguments.create_engine_config()


def expected_parameters(model, has_cache_scales):
    """The parameters that have to come from the files, by name."""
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
    if name.startswith(("mtp.", f"model.layers.{layers}.")):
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
    with set_default_torch_dtype(config.model_config.dtype):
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
        model.load_weights(iter(stored.items()))
    unread = [name for name, tensor in stored.items() if address(tensor) not in reads.addresses]
    text = config.model_config.hf_text_config
    return {
        "unloaded": [name for name, parameter in expected.items() if has_gap(parameter)],
        "unused": [name for name in unread if not never_served(name, text)],
        "unequal": [name for name in expected if has_unequal_scales(name, expected[name])],
        "methods": methods(model),
    }


def check(folder, rendezvous, show_traceback):
    faults = {"error": None, "unloaded": [], "unused": [], "unequal": []}
    result = {"folder": str(folder), **faults, "methods": []}
    try:
        config = engine_config(folder)
        with set_current_vllm_config(config), torch.no_grad():
            distributed.init_distributed_environment(1, 0, rendezvous.as_uri(), 0, "gloo")
            # The groups of processes depend on whether the model has experts.
            distributed.destroy_model_parallel()
            distributed.ensure_model_parallel_initialized(1, 1)
            result |= load(config)
    except Exception as error:
        result["error"] = f"{type(error).__name__}: {error}"
        if show_traceback:
            traceback.print_exc()
    return result | {"whole": not any(result[fault] for fault in faults)}


def main():
    parser = argparse.ArgumentParser(description="Loads folders with vLLM, without a GPU.")
    parser.add_argument("--capability", type=int, default=90, help="the card's, as 90 for an H100")
    parser.add_argument("--traceback", action="store_true")
    parser.add_argument("folders", nargs="+", type=Path)
    arguments = parser.parse_args()
    choose_kernels_for(arguments.capability)
    whole = True
    with tempfile.TemporaryDirectory() as scratch:
        for folder in arguments.folders:
            with contextlib.redirect_stdout(sys.stderr):
                result = check(folder, Path(scratch, "rendezvous"), arguments.traceback)
            print(json.dumps(result), flush=True)
            whole &= result["whole"]
        distributed.cleanup_dist_env_and_memory()
    return 0 if whole else 1


if __name__ == "__main__":
    sys.exit(main())

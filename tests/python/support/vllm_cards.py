"""Runs vLLM's own CUDA platform without a GPU, by giving it a card's identity.

Import this before vLLM. Nothing here says what a card supports: vLLM, its compiled library and
Humming work that out from the identity. FlashInfer is not installed, so vLLM never chooses it.
"""

import contextlib
import ctypes
import json
import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

# Each card has its compute capability, its multiprocessors and its memory in GiB.
CARDS = {
    "T4": (75, 40, 16),
    "A100": (80, 108, 80),
    "RTX 4090": (89, 128, 24),
    "H100": (90, 132, 80),
    "B200": (100, 148, 180),
}
DRIVER_CALLS = ["cuGetProcAddress_v2", "cuPointerGetAttribute", "cuTensorMapEncodeTiled"]
NO_DEVICE = 100
SCRATCH = tempfile.TemporaryDirectory(prefix="quantd-vllm-")


def load_empty_driver():
    """vLLM's library links to the driver, so it gets one whose every call finds no device."""
    source = "".join(f"int {name}(void) {{ return {NO_DEVICE}; }}\n" for name in DRIVER_CALLS)
    library = Path(SCRATCH.name, "libcuda.so.1")
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    ctypes.CDLL(library)


def choose_cuda():
    os.environ.update(
        CUDA_VISIBLE_DEVICES="",
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_LOGGING_LEVEL="ERROR",
        VLLM_LOGGING_STREAM="ext://sys.stderr",
        GLOO_SOCKET_IFNAME="lo",
        HF_HUB_OFFLINE="1",
    )
    # PyTorch has to look for a driver, and find none, before the empty one is there.
    torch.cuda.is_available()
    load_empty_driver()
    from vllm import platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    platforms._current_platform = NonNvmlCudaPlatform()


class OnPretendedCard(TorchFunctionMode):
    """Some layers allocate their workspace on "cuda" by name."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if kwargs and str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "meta"
        return function(*args, **kwargs or {})


def pretend(card, device):
    """Puts the card's tensors on `device`. vLLM caches its answers, so a process has one card."""
    import humming.device
    from vllm.platforms import current_platform

    capability, processors, memory = CARDS[card]
    major, minor = divmod(capability, 10)
    properties = SimpleNamespace(
        name=f"NVIDIA {card}",
        major=major,
        minor=minor,
        multi_processor_count=processors,
        total_memory=memory << 30,
        is_integrated=False,
    )
    torch.cuda.get_device_properties = lambda *_: properties
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    # Layers make streams and events as they are built, and use them only when they run.
    torch.cuda.Stream, torch.cuda.Event = torch.cpu.Stream, torch.cpu.Event
    type(current_platform).device_count = staticmethod(lambda: 1)
    type(current_platform).device_type = device
    type(current_platform).current_device = staticmethod(lambda: device)
    identity = SimpleNamespace(sm_version=capability, sm_major=major, sm_minor=minor, is_ppu=False)
    extension = SimpleNamespace(_DeviceInfo=lambda _: identity)
    humming.device._get_device_info_extension = lambda: extension


@contextlib.contextmanager
def configured(folder, **options):
    """Makes vLLM's configuration for a folder the current one."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.torch_utils import set_default_torch_dtype

    settings = json.loads(Path(folder, "config.json").read_text())
    has_ngrams = bool(settings.get("text_config", settings).get("ple_layer_ids"))
    arguments = EngineArgs(
        str(folder),
        enforce_eager=True,
        use_tqdm_on_load=False,
        max_model_len=128,
        # An offloaded table of n-grams would lie in pinned memory, which needs the driver.
        engram_config={"cpu_offload": False} if has_ngrams else None,
        compilation_config={"custom_ops": ["none"]},
        **options,
    )
    # vLLM would import each model class in a process of its own, which takes most of a minute.
    with patch("vllm.model_executor.models.registry._run_in_subprocess", lambda run: run()):
        config = arguments.create_engine_config()
    rendezvous = Path(SCRATCH.name, f"rendezvous-{os.getpid()}").as_uri()
    with set_current_vllm_config(config), torch.no_grad(), OnPretendedCard():
        distributed.init_distributed_environment(1, 0, rendezvous, 0, "gloo")
        # The groups of processes depend on whether the model has experts.
        distributed.destroy_model_parallel()
        distributed.ensure_model_parallel_initialized(1, 1)
        with set_default_torch_dtype(config.model_config.dtype):
            yield config


choose_cuda()

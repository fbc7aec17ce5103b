"""Results as transformers decodes them."""

from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, CompressedTensorsConfig


def load(folder: Path, device: str = "cpu") -> Any:
    """A model in F32, with any quantized weights decoded by transformers."""
    is_quantized = "quantization_config" in (folder / "config.json").read_text()
    decoding = {"quantization_config": CompressedTensorsConfig(run_compressed=False)}
    settings = decoding if is_quantized else {}
    return AutoModelForCausalLM.from_pretrained(folder, device_map=device, **settings).float()

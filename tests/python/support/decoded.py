"""Results as transformers decodes them."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM


def load(folder: Path, device: str = "cpu") -> Any:
    """A model in F32, with any quantized weights decoded by transformers."""
    model: Any = AutoModelForCausalLM.from_pretrained(folder, device_map=device)
    # The first call decodes each layer by its own scheme. `dequantize` would take one for all.
    with torch.no_grad():
        model(torch.zeros(1, 1, dtype=torch.long, device=device))
    # The model's own method refuses a model that was quantized.
    return torch.nn.Module.float(model)

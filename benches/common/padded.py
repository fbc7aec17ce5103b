"""SmolLM2 with zeros added, so that every row is a multiple of 256 and it computes the same.

Usage: python -m benches.common.padded FOLDER [SOURCE_FOLDER]

Its own rows of 576 cannot hold GGUF's K and codebook types.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from support.harness import SMOLLM2, model_folder

# The hidden size and the query heads, and the key heads.
WIDENED = {576: 768, 192: 256}


def write(source: Path, folder: Path) -> Path:
    folder.mkdir()
    for file in source.glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    share, tensors = 576 / WIDENED[576], {}
    for name, tensor in load_file(source / "model.safetensors").items():
        widened = torch.zeros([WIDENED.get(extent, extent) for extent in tensor.shape])
        # A norm's mean square is now taken over the zeros too.
        factor = share**0.5 if name.endswith("norm.weight") else 1
        widened[tuple(slice(extent) for extent in tensor.shape)] = tensor.float() * factor
        tensors[name] = widened
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    config |= {"hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 4}
    config["rms_norm_eps"] *= share
    config["torch_dtype"] = "float32"
    (folder / "config.json").write_text(json.dumps(config))
    return folder


if __name__ == "__main__":
    write(Path(sys.argv[2]) if sys.argv[2:] else model_folder(SMOLLM2), Path(sys.argv[1]))

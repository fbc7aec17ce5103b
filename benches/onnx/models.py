"""Makes each model with its inputs, unless the work folder already has it.

Usage: python -m benches.onnx.models WORK_FOLDER [MODEL...]

It needs Debian's jargon-text, opencv-doc, mate-backgrounds and espeak-ng.
"""

import sys
from importlib import import_module
from pathlib import Path

# Each model's function is in one of these modules. They import torch, which takes seconds that a
# run on finished folders does not have to spend.
MAKERS = {
    "minilm": "released",
    "resnet18": "released",
    "e5_small": "released",
    "distilbert": "released",
    "mpnet": "released",
    "vit": "released",
    "whisper_encoder": "released",
    "dqn": "agents",
    "ppo": "agents",
    "mamba2": "forecasters",
    "forecaster": "forecasters",
}


def prepared(work: Path, name: str) -> Path:
    folder = work / name
    # Each function writes this file last.
    if not (folder / "unseen.npz").exists():
        make = getattr(import_module(f"benches.onnx.{MAKERS[name]}"), name)
        folder.mkdir(parents=True, exist_ok=True)
        make(folder)
    return folder


if __name__ == "__main__":
    for each in sys.argv[2:] or MAKERS:
        print(prepared(Path(sys.argv[1]), each), flush=True)

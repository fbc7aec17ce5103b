"""AutoRound's time for `int4` on a released model, set up as in `released_quality`'s comparison.

Usage: python -m benches.speed.auto_round MODEL_FOLDER TEXT [--layers COUNT]

TEXT is the one that `released_quality` leaves in its work folder. AutoRound tunes one layer after
another, each for the same number of steps. So with `--layers`, this times only the first few, and
scales that up without any time for loading and saving.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benches.common.judge import WINDOW, windows
from benches.common.peers import auto_round
from benches.quality.released_quality import DEVICE, TOKENS
from support.harness import seconds

GROUP, STEPS = 128, 200


def time_layers(source: Path, rows: torch.Tensor, layers: int, steps: int) -> float:
    model = AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=layers).to(DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(source)
    settings = {"iters": steps, "device_map": DEVICE}
    return seconds(lambda: auto_round(model, tokenizer, rows, "int4", GROUP, **settings))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--layers", type=int)
    given = parser.parse_args()
    rows = windows(given.model, given.text.read_text(), TOKENS // WINDOW)
    whole = AutoConfig.from_pretrained(given.model).num_hidden_layers
    layers = given.layers or whole
    # This loads the libraries and their kernels.
    time_layers(given.model, rows[:8], 1, 2)
    taken = time_layers(given.model, rows, layers, STEPS)
    print(f"{layers} layers: {taken:.1f} s, which makes {taken / layers * whole:.0f} s for {whole}")

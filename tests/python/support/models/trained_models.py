"""Tiny models that are trained briefly on the ASCII passages of the built-in calibration text.

Usage: PYTHONPATH=tests/python python -m support.models.trained_models FOLDER [NAME ...]

Calibration gains little on random weights, whose inputs have no structure to exploit. Each
FOLDER/NAME is laid out as by families.py.
"""

import functools
import json
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer

from support.harness import ROOT
from support.models import families
from support.models.family_table import FAMILIES, FULL, VOCABULARY, changed
from support.models.tiny_tokenizer import write_tokenizer

TRAINED = {
    "qwen3": FAMILIES["qwen3"],
    "qwen3_moe": FAMILIES["qwen3_moe"],
    "qwen3_5_text": changed(
        FAMILIES["qwen3_5_text"],
        num_hidden_layers=2,
        full_attention_interval=2,
        layer_types=["linear_attention", FULL],
        linear_num_value_heads=4,
    ),
}
STEPS = 240
BATCH = 8
LENGTH = 64
PEAK_LEARNING_RATE = 3e-3


def corpus(name, folder):
    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder, VOCABULARY, name)
    with (ROOT / "src/engine/model/calibration.jsonl").open(encoding="utf-8") as lines:
        passages = [json.loads(line).get("text", "") for line in lines]
    text = "\n".join(filter(str.isascii, passages))
    return torch.tensor(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids)


def train(model, tokens):
    """Returns the mean loss of the last ten steps."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, PEAK_LEARNING_RATE, total_steps=STEPS, pct_start=0.1
    )
    windows = tokens.unfold(0, LENGTH, 1)
    # Without the balancing loss, a few experts take all the tokens.
    balance = {"output_router_logits": True} if hasattr(model.config, "num_experts") else {}
    losses = []
    for _ in range(STEPS):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        loss = model(input_ids=batch, labels=batch, use_cache=False, **balance).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return sum(losses[-10:]) / 10


def write(name, folder):
    torch.manual_seed(0)
    model = families.build(name, TRAINED[name].settings)
    model.set_experts_implementation("eager")
    loss = train(model, corpus(name, folder))
    # Guessing among the tokens gives 5.95.
    assert loss < 4, f"{name} learnt too little: its loss is {loss:.2f}"
    print(f"{name}: loss {loss:.2f}")
    return families.save(model, TRAINED[name], folder)


@functools.cache
def trained_folder(name):
    """The model's folder, trained once for each process. Copy it before changing it."""
    return write(name, Path(families.SCRATCH.name, f"{name}-trained"))


if __name__ == "__main__":
    # The order of a sum, and so the weights, would depend on the number of threads.
    torch.set_num_threads(1)
    for chosen in sys.argv[2:] or TRAINED:
        write(chosen, Path(sys.argv[1], chosen))

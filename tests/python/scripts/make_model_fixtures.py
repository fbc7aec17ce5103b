"""Draws the weights of `tests/fixtures/models` again, and writes transformers' logits for them.

Usage: PYTHONPATH=tests/python python tests/python/scripts/make_model_fixtures.py [FOLDER_NAME ...]

These few models let `cargo test` run without Python. Each folder's `config.json` defines its model.
A new family needs none, since CI checks the logits of every model in the family table.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

from support.models.families import default_model
from support.models.family_table import without

FOLDER = Path(__file__).parents[2] / "fixtures/models"


@torch.no_grad()
def write(folder):
    settings = AutoConfig.from_pretrained(folder).to_dict()
    model = default_model(settings["model_type"], **without(settings, "model_type", "dtype"))
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            # Gains far apart make some inputs matter far more than others, as in trained models.
            weight.copy_(
                torch.randn_like(weight) * 0.2
                if "bias" in name
                else torch.randn_like(weight).exp() / 2
            )
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    tokens = torch.randint(256, (2, 12))
    logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens).logits
    save_file({"tokens": tokens.int(), "logits": logits}, folder / "logits")


if __name__ == "__main__":
    for name in sys.argv[1:] or [path.parent.name for path in FOLDER.glob("*/config.json")]:
        write(FOLDER / name)
    # GGUF wants a merge. It takes the place of a byte that UTF-8 never has.
    alphabet = sorted({*pre_tokenizers.ByteLevel.alphabet(), "th"} - {"ÿ"})
    tokenizer = Tokenizer(
        models.BPE({letter: index for index, letter in enumerate(alphabet)}, [("t", "h")])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(False),
        decoders.ByteLevel(),
    )
    tokenizer.save(str(FOLDER / "tokenizer.json"), pretty=False)

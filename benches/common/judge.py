"""The texts that SmolLM2's results are measured on, and their KL divergence by transformers.

Usage: python -m benches.common.judge WIKITEXT_FOLDER TEXTS_FOLDER    (writes the texts)
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW, WINDOWS = 512, 8


def texts(wikitext: Path) -> dict[str, str]:
    """WikiText-2's test set, Python's argparse module, and a part of its language reference."""
    return {
        "wiki": (wikitext / "test.txt").read_text(),
        "code": Path(argparse.__file__).read_text()[3000:],
        "technical": topics["specialnames"],
    }


def windows(model: Path, text: str, count: int) -> torch.Tensor:
    tokens = AutoTokenizer.from_pretrained(model)(text[: 8 * count * WINDOW])
    return torch.tensor(tokens["input_ids"][: count * WINDOW]).view(count, WINDOW)


@torch.inference_mode()
def sampled_text(model: Any, tokenizer: Any, tokens: int, seed: int) -> str:
    """One sequence in four starts as a document does, and the others with a random token."""
    torch.manual_seed(seed)
    count = tokens // WINDOW
    # Read again, a text may have fewer tokens than were sampled.
    written = [torch.randint(len(tokenizer), (count + 1 + count // 8, 1)).to(model.device)]
    written[0][::4] = tokenizer.bos_token_id
    cache = None
    while len(written) < WINDOW:
        output = model(written[-1], past_key_values=cache)
        cache = output.past_key_values
        written.append(torch.multinomial(output.logits[:, -1].float().softmax(-1), 1))
    return str(tokenizer.decode(torch.cat(written, 1).flatten()))


def describe(found: dict[str, float]) -> str:
    each = ", ".join(f"{name} {divergence:.4f}" for name, divergence in found.items())
    return f"KL {mean(found.values()):.4f} ({each})"


class Judge:
    def __init__(self, source: Path, texts: dict[str, str], device: str = "cpu") -> None:
        self.device = device
        self.rows = {name: windows(source, text, WINDOWS) for name, text in texts.items()}
        original = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        self.expected = {name: self.predict(original, name) for name in texts}

    @torch.inference_mode()
    def predict(self, model: Any, text: str) -> torch.Tensor:
        rows = self.rows[text].to(self.device)
        model.to(self.device)
        return torch.cat([model(row[None]).logits[0].log_softmax(-1) for row in rows])

    def __call__(self, model: Any) -> dict[str, float]:
        return {
            name: float((before.exp() * (before - self.predict(model, name))).sum(-1).mean())
            for name, before in self.expected.items()
        }


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(exist_ok=True)
    for name, text in texts(Path(sys.argv[1])).items():
        Path(sys.argv[2], f"{name}.txt").write_text(text)

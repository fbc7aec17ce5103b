"""gpt2's perplexity in transformers, before and after a round trip through quantd.

Usage: python -m benches.quality.perplexity TEXT_FILE

The text is cut into windows of 1,024 tokens.
"""

import math
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.harness import GPT2, model_folder, serve

WINDOW = 1024


def perplexity(folder: Path, windows: torch.Tensor) -> float:
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    if loading["missing_keys"]:
        raise RuntimeError(f"missing from {folder}: {loading['missing_keys']}")
    with torch.inference_mode():
        losses = [float(model(tokens, labels=tokens).loss) for tokens in windows[:, None]]
    return math.exp(sum(losses) / len(losses))


def main(text: Path) -> None:
    original = model_folder(GPT2)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(original)(text.read_text())["input_ids"])
    windows = tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)
    baseline = perplexity(original, windows)
    print(f"original: {baseline:.2f} over {len(windows)} windows")
    with serve() as server, tempfile.TemporaryDirectory() as folder:
        for scheme in ("int8", "int4"):
            quantized = server.run(original, scheme=scheme)
            plain = server.run(quantized["output_checkpoint_id"], scheme="f32")
            found = perplexity(server.download(plain, Path(folder, scheme)), windows)
            print(f"{scheme}: {found:.2f}, {found / baseline:.4f}x")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Calibration on a GPU: its error beside the CPU's.

Usage: python -m benches.quality.calibration_gpu cut WIKITEXT_FOLDER FOLDER    (needs no GPU)
       python -m benches.quality.calibration_gpu quality FOLDER

`cut` saves SmolLM2's first four layers, with the embeddings of just the tokens in two texts. That
is small enough to take to a host with no network.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benches.common.random_llama import numbers_as_words
from support.decoded import load
from support.harness import SMOLLM2, model_folder, serve

SEQUENCES, LENGTH, LAYERS = 64, 256, 4
CALIBRATED = {"effort": "calibrated", "format": "compressed-tensors"}


def cut(wikitext: Path, folder: Path) -> None:
    source = model_folder(SMOLLM2)
    texts = [(wikitext / name).read_text()[:100_000] for name in ("valid.txt", "test.txt")]
    seen, unseen = AutoTokenizer.from_pretrained(source)(texts)["input_ids"]
    tokens = torch.tensor(seen[: SEQUENCES * LENGTH] + unseen[: 16 * LENGTH])
    used, renumbered = torch.unique(tokens, return_inverse=True)
    model: Any = AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=LAYERS)
    embeddings = model.get_input_embeddings().weight.data[used]
    model.resize_token_embeddings(len(used)).weight.data.copy_(embeddings)
    model.save_pretrained(folder / "model")
    numbers_as_words(len(used), folder / "model")
    (folder / "seen.txt").write_text(" ".join(map(str, renumbered[: SEQUENCES * LENGTH].tolist())))
    torch.save(renumbered[SEQUENCES * LENGTH :].view(-1, LENGTH).clone(), folder / "unseen.pt")


@torch.inference_mode()
def quality(folder: Path) -> None:
    def outputs(model: Path) -> Any:
        return load(model).model(torch.load(folder / "unseen.pt")).last_hidden_state

    original, text = outputs(folder / "model"), folder / "seen.txt"
    with serve(device="cuda") as server, tempfile.TemporaryDirectory() as scratch:

        def error(scheme: str, device: str) -> float:
            options = CALIBRATED | {"scheme": scheme, "device": device, "calibration": text}
            job = server.run(folder / "model", **options)
            result = outputs(server.download(job, Path(scratch, job["id"])))
            return float((result - original).square().sum() / original.square().sum())

        for scheme in ("int4", "nvfp4"):
            gpu, cpu = error(scheme, "cuda"), error(scheme, "cpu")
            print(f"{scheme}: output error {gpu:.5f}, {gpu / cpu - 1:+.1%} on the CPU's")


if __name__ == "__main__":
    if sys.argv[1] == "quality":
        quality(Path(sys.argv[2]))
    else:
        cut(Path(sys.argv[2]), Path(sys.argv[3]))

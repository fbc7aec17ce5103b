"""Calibration on a GPU: its speed beside llm-compressor's GPTQ, and its error beside the CPU's.

Usage: python benches/calibration_gpu.py cut WIKITEXT_FOLDER FOLDER    (needs no GPU)
       python benches/calibration_gpu.py quality FOLDER
       python benches/calibration_gpu.py speed

`cut` saves SmolLM2's first four layers, with the embeddings of just the tokens in two texts. That
is small enough to take to a host with no network.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from harness import SMOLLM2, model_folder, seconds, serve
from peers import gptq, load
from random_llama import RandomLlama, numbers_as_words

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


def speed(folder: Path, sequences: int, length: int) -> None:
    """Both are warm, and go from file to file on tmpfs with the same number of random tokens."""
    shape = RandomLlama(layers=16, hidden=2048, intermediate=8192, keys=512)
    source, rows = (
        shape.write(folder / "model"),
        torch.randint(shape.vocabulary, (sequences, length)),
    )
    numbers_as_words(shape.vocabulary, source)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(source / "tokenizer.json"))
    (folder / "text").write_text(" ".join(map(str, rows.flatten().tolist())))
    options = CALIBRATED | {"scheme": "int4", "calibration_tokens": rows.numel()}
    with serve(device="cuda", data=folder / "data") as server:

        def timed(text: Path | str) -> float:
            # A new checkpoint has no notes from an earlier job.
            return server.timed(server.upload(source), calibration=text, **options)

        _, ours, sampling = timed(folder / "text"), timed(folder / "text"), timed("sampled")
        print(f"{rows.numel()} tokens: quantd {ours:.2f} s, or {sampling:.2f} s if it writes them")
        print(f"  in {server.peak_memory_mib():.0f} MiB of host memory", flush=True)

    def peer(model: Path, batch_size: int) -> None:
        loaded = AutoModelForCausalLM.from_pretrained(model, device_map="cuda")
        gptq(loaded, rows, folder / "theirs", 128, processor=tokenizer, batch_size=batch_size)

    shape.layers = 1
    peer(shape.write(folder / "warm-up"), 1)
    for batch_size, label in ((1, "as it comes"), (16, "in batches of 16")):
        theirs = seconds(partial(peer, source, batch_size))
        print(f"  GPTQ {label}: {theirs:.1f} s, {theirs / ours:.1f}x as long", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "speed":
        for sizes in ((SEQUENCES, LENGTH), (128, 512)):
            with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
                speed(Path(memory), *sizes)
    elif sys.argv[1] == "quality":
        quality(Path(sys.argv[2]))
    else:
        cut(Path(sys.argv[2]), Path(sys.argv[3]))

"""Calibrated int4 of large random models on a GPU, from file to file on tmpfs.

Usage: python -m benches.speed.large_models experts [--no-peer]
       python -m benches.speed.large_models whole

`experts` takes four layers of Qwen3-30B-A3B's shape, beside llm-compressor's GPTQ.
`whole` takes all 48, which needs about 100 GB of tmpfs: first on 262,144 tokens, and then with no
options and 24 GiB of the GPU's memory free. SmolLM2's tokenizer reads the built-in text for it.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benches.common.random_llama import RandomLlama, numbers_as_words
from support.harness import BINARY, SMOLLM2, Server, model_folder, run, seconds, serve

# Qwen3-30B-A3B's first four layers, in shards of about its size.
EXPERTS = RandomLlama(
    layers=4,
    hidden=2048,
    intermediate=768,
    queries=4096,
    keys=512,
    experts=128,
    vocabulary=151936,
    shards=2,
)
WHOLE = replace(EXPERTS, layers=48, shards=16)
# Sequences and their length: quantd's default, and a long text.
TEXTS = [(64, 256), (128, 2048)]
PEER_BATCH_TOKENS = 1 << 16


@dataclass
class Text:
    rows: torch.Tensor
    options: dict[str, Any]

    def __str__(self) -> str:
        return "{} sequences of {}".format(*self.rows.shape)


def write_model(shape: RandomLlama, folder: Path) -> Path:
    numbers_as_words(shape.vocabulary, shape.write(folder))
    return folder


def write_text(shape: RandomLlama, folder: Path, sequences: int, length: int) -> Text:
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(shape.vocabulary, (sequences, length), generator=generator)
    path = folder / f"{sequences}-{length}.txt"
    # quantd reads eight bytes for each token, and so cuts this text into just these rows.
    path.write_text("".join(f"{token:<8}" for token in rows.flatten().tolist()))
    options = {
        "scheme": "int4",
        "format": "compressed-tensors",
        "effort": "calibrated",
        "calibration": path,
        "calibration_tokens": rows.numel(),
        "sequence_length": length,
    }
    return Text(rows, options)


def time_quantd(server: Server, checkpoint: str, text: Text, runs: int) -> float:
    times = [server.timed(checkpoint, **text.options) for _ in range(runs)]
    listed = ", ".join(f"{time:.2f}" for time in times)
    memory = server.peak_memory_mib()
    print(f"{text}: quantd {listed} s, in {memory:.0f} MiB of host memory", flush=True)
    return median(times)


def time_peer(source: Path, text: Text, all_experts: bool) -> float:
    """The peer stays on the GPU, with large batches and one pass for each layer."""
    from llmcompressor.modeling.moe.linearize import load_quantizable_moe
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    from benches.common.peers import gptq

    settings = {
        "processor": PreTrainedTokenizerFast(tokenizer_file=str(source / "tokenizer.json")),
        "batch_size": min(len(text.rows), PEER_BATCH_TOKENS // text.rows.shape[1]),
        "sequential_offload_device": "cuda",
        "propagate_error": False,
        "moe_calibrate_all_experts": all_experts,
    }

    def work() -> None:
        with load_quantizable_moe():
            model = AutoModelForCausalLM.from_pretrained(source, device_map="cuda")
        gptq(model, text.rows, source.parent / "theirs", 128, **settings)

    taken = seconds(work)
    shutil.rmtree(source.parent / "theirs")
    return taken


def experts(folder: Path, has_peer: bool) -> None:
    source = write_model(EXPERTS, folder / "model")
    texts = [write_text(EXPERTS, folder, *sizes) for sizes in TEXTS]
    with serve(device="cuda", data=folder / "data") as server:
        ours = list(map(partial(time_quantd, server, server.upload(source), runs=3), texts))
    if not has_peer:
        return
    # This compiles the peer's kernels.
    time_peer(write_model(replace(EXPERTS, layers=1), folder / "warm-up"), texts[0], False)
    for all_experts, label in ((False, "its own tokens"), (True, "all tokens")):
        for text, time in zip(texts, ours, strict=True):
            theirs = time_peer(source, text, all_experts)
            print(
                f"{text}: GPTQ, showing each expert {label}, {theirs:.1f} s, "
                f"{theirs / time:.1f}x as long",
                flush=True,
            )


@contextmanager
def leaving_free(gib: int) -> Iterator[None]:
    held = torch.empty(torch.cuda.mem_get_info()[0] - (gib << 30), dtype=torch.uint8, device="cuda")
    print(f"with {gib} GiB free", flush=True)
    yield
    del held
    torch.cuda.empty_cache()


def whole(folder: Path) -> None:
    """The command line reads the model in place, where a server would hold a second copy."""
    source = WHOLE.write(folder / "model")
    tokenizer = json.loads((model_folder(SMOLLM2) / "tokenizer.json").read_text())
    tokens = tokenizer["model"]["vocab"]
    tokens |= {f"<unused {token}>": token for token in range(len(tokens), WHOLE.vocabulary)}
    (source / "tokenizer.json").write_text(json.dumps(tokenizer))
    result, path = folder / "result", folder / "report.json"

    def time_job(*flags: str) -> None:
        options = ["--runtime", "vllm", "--scheme", "int4", "--report", str(path), *flags]
        taken = seconds(lambda: run(BINARY, "quantize", source, "-o", result, *options))
        report = json.loads(path.read_text())
        stages = ", ".join(f"{it['stage']} {it['seconds']:.1f}" for it in report["stages"])
        tokens = report["calibration"]["tokens"]
        print(f"{tokens} tokens: {taken:.1f} s ({stages})", flush=True)
        shutil.rmtree(result)
        path.unlink()

    time_job("--calibration-tokens", "262144")
    with leaving_free(24):
        time_job()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        if sys.argv[1] == "whole":
            whole(Path(scratch))
        else:
            experts(Path(scratch), "--no-peer" not in sys.argv)

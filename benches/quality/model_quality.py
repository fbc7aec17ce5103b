"""Calibration's KL divergence and time, beside AutoRound, llm-compressor and llama-quantize.

Usage: python -m benches.quality.model_quality [OPTIONS] WIKITEXT_FOLDER WORK_FOLDER [SCHEME...]

For each seed, every tool calibrates on the same text: what the model writes through transformers,
or a part of `valid.txt`. transformers and llama-perplexity do the measuring, on `test.txt`, on
Python's argparse module and on Python's language reference. quantd's results are made afresh. The
peers' figures are kept in the work folder.
"""

import argparse
import json
import re
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benches.common.judge import WINDOW, WINDOWS, Judge, sampled_text, texts, windows
from benches.common.peers import auto_round, gptq_at_its_best
from support.decoded import load
from support.harness import BINARY, SMOLLM2, Server, model_folder, run, seconds, serve

MIXES = ["q4_k_m", "q4_0", "q3_k_m"]


@dataclass
class Outcome:
    seconds: float
    divergences: dict[str, float]
    # This is set only for a GGUF file.
    megabytes: float | None = None


def is_gguf(scheme: str) -> bool:
    return scheme.startswith(("q", "iq"))


def overall(outcomes: list[Outcome]) -> float:
    return mean(mean(outcome.divergences.values()) for outcome in outcomes)


def duration(outcomes: list[Outcome]) -> float:
    return mean(outcome.seconds for outcome in outcomes)


def describe(outcomes: list[Outcome]) -> str:
    """Each text's mean over the seeds, with half of their range."""
    by_text = {
        name: [outcome.divergences[name] for outcome in outcomes]
        for name in outcomes[0].divergences
    }
    each = (
        f"{name} {mean(kl):.4f} ± {(max(kl) - min(kl)) / 2:.4f}" for name, kl in by_text.items()
    )
    size = f"{outcomes[0].megabytes:.1f} MB, " if outcomes[0].megabytes else ""
    return f"{size}{duration(outcomes):.1f} s, KL {overall(outcomes):.4f} ({', '.join(each)})"


class Bench:
    def __init__(self, settings: argparse.Namespace, server: Server) -> None:
        self.settings, self.server = settings, server
        self.source: Path = settings.model or model_folder(SMOLLM2)
        self.tokenizer = AutoTokenizer.from_pretrained(self.source)
        self.texts = texts(settings.wikitext)

    @cached_property
    def by_transformers(self) -> Judge:
        return Judge(self.source, self.texts, self.settings.device)

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        path: Path = self.settings.work / name
        if not path.exists():
            make(path)
        return path

    def sampled(self, seed: int) -> str:
        return sampled_text(self.original(), self.tokenizer, self.settings.tokens, seed)

    def wikitext(self, seed: int) -> str:
        """Each seed starts in another place of the text, which goes round."""
        text: str = (self.settings.wikitext / "valid.txt").read_text()
        start = seed * len(text) // self.settings.seeds
        return text[start:] + text[:start]

    def label(self, seed: int) -> str:
        return f"{self.settings.text}-{self.settings.tokens}-{seed}"

    def cut(self, text: str) -> torch.Tensor:
        return windows(self.source, text, self.settings.tokens // WINDOW)

    def text(self, seed: int) -> Path:
        def write(path: Path) -> None:
            whole = self.sampled(seed) if self.settings.text == "sampled" else self.wikitext(seed)
            # The spare text keeps the last row whole if tokens merge when they are read again.
            path.write_text(self.tokenizer.decode(self.cut(whole).flatten()) + whole[:1000])

        return self.made(f"{self.label(seed)}.txt", write)

    def rows(self, seed: int) -> torch.Tensor:
        return self.cut(self.text(seed).read_text())

    def float_gguf(self) -> Path:
        options = ["--scheme", "f32", "--format", "gguf"]
        return self.made(
            "f32.gguf", lambda to: run(BINARY, "quantize", self.source, "-o", to, *options)
        )

    def by_llama_cpp(self, model: Path) -> dict[str, float]:
        def divergence(name: str) -> float:
            def make(logits: Path) -> None:
                text = self.made(f"{name}.txt", lambda path: path.write_text(self.texts[name]))
                source = ["-m", str(self.float_gguf()), "-f", str(text), "--chunks", str(WINDOWS)]
                run("llama-perplexity", *source, "--kl-divergence-base", logits)

            base = ["--kl-divergence-base", str(self.made(f"{name}.logits", make))]
            output = run("llama-perplexity", "-m", model, "--kl-divergence", *base)
            return float(re.findall(r"Mean +KLD: +(\S+)", output)[0])

        return {name: divergence(name) for name in self.texts}

    def quantd(self, scheme: str, seed: int, **options: Any) -> Outcome:
        """A new checkpoint has no notes of an earlier job."""
        checkpoint = self.server.upload(self.source)
        options |= {
            "scheme": scheme,
            "format": "gguf" if is_gguf(scheme) else "compressed-tensors",
            "calibration": self.text(seed),
            "calibration_tokens": self.settings.tokens,
            "sequence_length": WINDOW,
        }
        start = time.perf_counter()
        job = self.server.run(checkpoint, **options)
        taken = time.perf_counter() - start
        with tempfile.TemporaryDirectory() as folder:
            result = self.server.download(job, Path(folder))
            if is_gguf(scheme):
                return Outcome(
                    taken, self.by_llama_cpp(result / "model.gguf"), job["files"][0]["bytes"] / 1e6
                )
            return Outcome(taken, self.by_transformers(load(result, self.settings.device)))

    def original(self) -> Any:
        return AutoModelForCausalLM.from_pretrained(self.source).to(self.settings.device)

    def autoround(self, scheme: str, seed: int, _: Path) -> Outcome:
        model, rows, start = self.original(), self.rows(seed), time.perf_counter()
        settings = {"iters": self.settings.steps, "device_map": self.settings.device}
        model = auto_round(model, self.tokenizer, rows, scheme, **settings)
        return Outcome(time.perf_counter() - start, self.by_transformers(model.float()))

    def llm_compressor(self, scheme: str, seed: int, folder: Path) -> Outcome:
        model, rows = self.original(), self.rows(seed)
        taken = seconds(lambda: gptq_at_its_best(model, rows, folder, scheme))
        return Outcome(taken, self.by_transformers(load(folder, self.settings.device)))

    def llama_quantize(self, mix: str, seed: int, folder: Path) -> Outcome:
        """The time leaves out the importance matrix, which all mixes share."""

        def measure(path: Path) -> None:
            source = ["-m", str(self.float_gguf()), "-f", str(self.text(seed))]
            run("llama-imatrix", *source, "--no-ppl", "--parse-special", "-o", path)

        importance = self.made(f"imatrix-{self.label(seed)}.gguf", measure)
        files = [self.float_gguf(), folder / "model.gguf"]
        taken = seconds(lambda: run("llama-quantize", "--imatrix", importance, *files, mix))
        return Outcome(taken, self.by_llama_cpp(files[1]), files[1].stat().st_size / 1e6)

    def kept(self, peer: Callable[[str, int, Path], Outcome], scheme: str, seed: int) -> Outcome:
        def measure(path: Path) -> None:
            with tempfile.TemporaryDirectory() as folder:
                path.write_text(json.dumps(asdict(peer(scheme, seed, Path(folder)))))

        name = f"{peer.__name__}-{scheme}-{self.label(seed)}.json"
        return Outcome(**json.loads(self.made(name, measure).read_text()))

    def compare(self, scheme: str) -> None:
        seeds = range(self.settings.seeds)
        peers = [self.llama_quantize] if is_gguf(scheme) else [self.autoround, self.llm_compressor]
        theirs = {}
        for peer in peers:
            theirs[peer.__name__] = [self.kept(peer, scheme, seed) for seed in seeds]
            print(f"{scheme}, {peer.__name__}: {describe(theirs[peer.__name__])}", flush=True)
        strongest = min(theirs, key=lambda name: overall(theirs[name]))
        for name in self.settings.efforts:
            ours = [self.quantd(scheme, seed, effort=name) for seed in seeds]
            ratio = overall(ours) / overall(theirs[strongest])
            speed = duration(theirs[strongest]) / duration(ours)
            ratios = f"{ratio:.2f}x the KL of {strongest} at {speed:.1f}x its speed"
            print(f"{scheme}, {name}: {describe(ours)}, {ratios}", flush=True)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("wikitext", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("schemes", nargs="*", default=["int4", "nvfp4", *MIXES])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", type=Path, help="a folder, in place of SmolLM2")
    parser.add_argument("--text", choices=["sampled", "wikitext"], default="sampled")
    parser.add_argument("--tokens", type=int, default=131_072)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=200, help="AutoRound's, for each layer")
    parser.add_argument("--efforts", type=lambda text: text.split(","), default="calibrated,best")
    return parser.parse_args()


if __name__ == "__main__":
    given = arguments()
    given.work.mkdir(exist_ok=True)
    with serve(device=given.device) as running:
        bench = Bench(given, running)
        # This compiles the kernels. The peers' imports are not timed either.
        running.run(bench.source, effort="best", calibration="builtin", calibration_tokens=256)
        for chosen in given.schemes:
            bench.compare(chosen)

"""The KL divergence of SmolLM2 after effort=calibrated, beside llm-compressor and llama-quantize.

Usage: python benches/model_quality.py WIKITEXT_FOLDER WORK_FOLDER [CASE...]

The peers calibrate on `valid.txt`, and quantd on no text at all. transformers and llama-perplexity
do the measuring, on `test.txt`, on Python's argparse module and on Python's language reference.
Whatever the work folder holds already is not made again.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean
from typing import Any

import torch
from transformers import AutoTokenizer

from harness import BINARY, SMOLLM2, Server, model_folder, run, serve
from peers import SMOLLM2_GROUP, gptq, load, round_plainly

WINDOW, WINDOWS, CALIBRATION_WINDOWS = 512, 8, 128
MIXES = ["q4_k_m", "q4_0"]


def windows(text: str, count: int) -> torch.Tensor:
    tokens = AutoTokenizer.from_pretrained(model_folder(SMOLLM2))(text[: 8 * count * WINDOW])
    return torch.tensor(tokens["input_ids"][: count * WINDOW]).view(count, WINDOW)


class Bench:
    def __init__(self, wikitext: Path, work: Path, server: Server) -> None:
        self.valid, self.work, self.server = wikitext / "valid.txt", work, server
        self.source = model_folder(SMOLLM2)
        self.checkpoint = server.upload(self.source)
        self.texts = {
            "wiki": (wikitext / "test.txt").read_text(),
            "code": Path(argparse.__file__).read_text()[3000:],
            "technical": topics["specialnames"],
        }

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        if not (self.work / name).exists():
            make(self.work / name)
        return self.work / name

    def ours(self, name: str, **options: Any) -> Path:
        def make(folder: Path) -> None:
            self.server.download(self.server.run(self.checkpoint, **options), folder)

        return self.made(f"quantd-{name}", make)

    @torch.inference_mode()
    def by_transformers(self, folder: Path) -> list[float]:
        def predict(model: Any, text: str) -> torch.Tensor:
            rows = windows(text, WINDOWS)
            return torch.cat([model(row[None]).logits[0].log_softmax(-1) for row in rows])

        def original(name: str) -> torch.Tensor:
            def make(path: Path) -> None:
                torch.save(predict(load(self.source), self.texts[name]), path)

            return torch.Tensor(torch.load(self.made(f"{name}.pt", make)))

        model, found = load(folder), []
        for name, text in self.texts.items():
            before = original(name)
            found.append(float((before.exp() * (before - predict(model, text))).sum(-1).mean()))
        return found

    def float_gguf(self) -> Path:
        options = ["--scheme", "f32", "--format", "gguf"]
        return self.made(
            "f32.gguf", lambda to: run(BINARY, "quantize", self.source, "-o", to, *options)
        )

    def by_llama_cpp(self, model: Path) -> list[float]:
        def divergence(name: str) -> float:
            def make(logits: Path) -> None:
                text = self.made(f"{name}.txt", lambda path: path.write_text(self.texts[name]))
                source = ["-m", str(self.float_gguf()), "-f", str(text), "--chunks", str(WINDOWS)]
                run("llama-perplexity", *source, "--kl-divergence-base", logits)

            base = ["--kl-divergence-base", str(self.made(f"{name}.logits", make))]
            output = run("llama-perplexity", "-m", model, "--kl-divergence", *base)
            return float(re.findall(r"Mean +KLD: +(\S+)", output)[0])

        return [divergence(name) for name in self.texts]

    def show(self, result: Path) -> float:
        model = next(result.glob("model.[gs]*")) if result.is_dir() else result

        def measure(path: Path) -> None:
            is_gguf = model.suffix == ".gguf"
            path.write_text(
                json.dumps(self.by_llama_cpp(model) if is_gguf else self.by_transformers(result))
            )

        found: list[float] = json.loads(self.made(f"{result.name}.json", measure).read_text())
        each = ", ".join(f"{name} {kl:.4f}" for name, kl in zip(self.texts, found, strict=True))
        print(
            f"{result.name}: {model.stat().st_size} bytes, KL {mean(found):.4f} ({each})",
            flush=True,
        )
        return mean(found)

    def llama_quantize(self, mix: str) -> Path:
        def measure(path: Path) -> None:
            text = ["-f", str(self.valid), "--chunks", str(CALIBRATION_WINDOWS), "--no-ppl"]
            run("llama-imatrix", "-m", self.float_gguf(), *text, "-o", path)

        command = ["llama-quantize", "--imatrix", str(self.made("imatrix.gguf", measure))]
        return self.made(
            f"llama.cpp-{mix}.gguf", lambda to: run(*command, self.float_gguf(), to, mix)
        )

    def peers(self, case: str) -> list[Path]:
        if case in MIXES:
            return [self.llama_quantize(case)]

        def calibrate(folder: Path) -> None:
            rows = windows(self.valid.read_text(), CALIBRATION_WINDOWS)
            gptq(load(self.source), rows, folder, SMOLLM2_GROUP)

        plain = self.made(f"llm-compressor-{case}", lambda to: round_plainly(self.source, to, case))
        return [plain, self.made("llm-compressor-gptq", calibrate)] if case == "int4" else [plain]

    def compare(self, case: str) -> None:
        options: dict[str, Any] = {"scheme": case, "effort": "calibrated"}
        if case == "target_bytes":
            rivals = [self.ours("q4_k_m", **options | {"scheme": "q4_k_m"})]
            options |= {"scheme": "q4_k_m", case: self.llama_quantize("q4_k_m").stat().st_size}
        else:
            rivals = self.peers(case)
            options |= {} if case in MIXES else {"format": "compressed-tensors"}
        theirs = [self.show(rival) for rival in rivals]
        ours = self.show(self.ours(case, **options))
        for rival, divergence in zip(rivals, theirs, strict=True):
            print(f"  {ours / divergence:.2f}x that of {rival.name}", flush=True)


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(exist_ok=True)
    with serve() as running:
        bench = Bench(Path(sys.argv[1]), Path(sys.argv[2]), running)
        for chosen in sys.argv[3:] or ["int4", "nvfp4", *MIXES, "target_bytes"]:
            bench.compare(chosen)

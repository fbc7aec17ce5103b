"""The KL divergence of SmolLM2 after effort=calibrated, beside llm-compressor and llama-quantize.

Usage: python benches/model_quality.py WIKITEXT_FOLDER WORK_FOLDER [CASE...]

The peers calibrate on `valid.txt`, and quantd on no text at all. transformers and llama-perplexity
do the measuring, on `test.txt`, on Python's argparse module and on Python's language reference.
quantd's results are made afresh. The peers' are kept in the work folder, with their figures.
"""

import json
import re
import sys
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from statistics import mean
from typing import Any

from harness import BINARY, SMOLLM2, Server, model_folder, run, serve
from judge import WINDOWS, Judge, describe, texts, windows
from peers import SMOLLM2_GROUP, gptq, load, round_plainly

CALIBRATION_WINDOWS = 128
MIXES = ["q4_k_m", "q4_0"]


class Bench:
    def __init__(self, wikitext: Path, work: Path, server: Server) -> None:
        self.valid, self.work, self.server = wikitext / "valid.txt", work, server
        self.source = model_folder(SMOLLM2)
        self.checkpoint = server.upload(self.source)
        self.texts = texts(wikitext)

    @cached_property
    def by_transformers(self) -> Judge:
        return Judge(self.source, self.texts)

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        if not (self.work / name).exists():
            make(self.work / name)
        return self.work / name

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

    def measure(self, result: Path) -> dict[str, float]:
        model = next(result.glob("model.[gs]*")) if result.is_dir() else result
        print(f"{result.name}: {model.stat().st_size} bytes", flush=True)
        is_gguf = model.suffix == ".gguf"
        return self.by_llama_cpp(model) if is_gguf else self.by_transformers(load(result))

    def ours(self, **options: Any) -> dict[str, float]:
        job = self.server.run(self.checkpoint, **options)
        with tempfile.TemporaryDirectory() as folder:
            return self.measure(self.server.download(job, Path(folder, "quantd")))

    def theirs(self, result: Path) -> dict[str, float]:
        def measure(path: Path) -> None:
            path.write_text(json.dumps(self.measure(result)))

        return dict(json.loads(self.made(f"{result.name}.json", measure).read_text()))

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
            rows = windows(self.source, self.valid.read_text(), CALIBRATION_WINDOWS)
            gptq(load(self.source), rows, folder, SMOLLM2_GROUP)

        plain = self.made(f"llm-compressor-{case}", lambda to: round_plainly(self.source, to, case))
        return [plain, self.made("llm-compressor-gptq", calibrate)] if case == "int4" else [plain]

    def compare(self, case: str) -> None:
        options: dict[str, Any] = {"scheme": case, "effort": "calibrated"}
        rivals = self.peers("q4_k_m" if case == "target_bytes" else case)
        if case == "target_bytes":
            options |= {"scheme": "q4_k_m", case: rivals[0].stat().st_size}
        elif case not in MIXES:
            options["format"] = "compressed-tensors"
        ours = self.ours(**options)
        print(f"{case}: {describe(ours)}", flush=True)
        for rival in rivals:
            theirs = self.theirs(rival)
            ratio = mean(ours.values()) / mean(theirs.values())
            print(f"  {ratio:.2f}x that of {rival.name}, {describe(theirs)}", flush=True)


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(exist_ok=True)
    with serve() as running:
        bench = Bench(Path(sys.argv[1]), Path(sys.argv[2]), running)
        for chosen in sys.argv[3:] or ["int4", "nvfp4", *MIXES, "target_bytes"]:
            bench.compare(chosen)

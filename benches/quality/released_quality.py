"""The KL divergence of compressed-tensors results on released weights, measured by transformers.

Usage: python -m benches.quality.released_quality WIKITEXT_FOLDER WORK_FOLDER MODEL_FOLDER FLAGS...

Each FLAGS is one job's, such as "--scheme int4". In them, TEXT stands for 131,072 tokens that the
model has written through transformers. A result is measured on 12 windows of 512 tokens each of
WikiText-2's test set, Python 3.11's tarfile module and a page of its language reference. The texts
are kept in the work folder.
"""

import argparse
import json
import re
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benches.common.judge import WINDOW, sampled_text, texts, windows
from support.harness import BINARY, run

WINDOWS, TOKENS = 12, 131_072
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def with_stacks(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """transformers reads Granite's experts only as the release has them, in two stacks."""
    experts: dict[str, int] = {}
    for name in tensors:
        if found := re.fullmatch(r"(.*block_sparse_moe)\.experts\.\d+\.down_proj\.weight", name):
            experts[found[1]] = experts.get(found[1], 0) + 1
    for module, count in experts.items():
        gate, up, down = (
            torch.stack(
                [tensors.pop(f"{module}.experts.{at}.{part}.weight") for at in range(count)]
            )
            for part in ("gate_proj", "up_proj", "down_proj")
        )
        tensors[f"{module}.input_linear.weight"] = torch.cat([gate, up], 1)
        tensors[f"{module}.output_linear.weight"] = down
    return tensors


class Bench:
    def __init__(self, wikitext: Path, work: Path, source: Path) -> None:
        self.source, self.work = source, work
        made = texts(wikitext) | {"code": Path(tarfile.__file__).read_text()[9000:]}
        self.rows = {}
        for name, text in made.items():
            if not (path := work / f"{name}.txt").exists():
                path.write_text(text)
            self.rows[name] = windows(source, path.read_text(), WINDOWS)
        self.original = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(DEVICE)
        self.expected = {name: self.predict(self.original, name) for name in self.rows}

    @torch.inference_mode()
    def predict(self, model: Any, text: str) -> torch.Tensor:
        logits: torch.Tensor = model(self.rows[text].to(DEVICE), use_cache=False).logits
        return logits.log_softmax(-1)

    def sampled(self) -> Path:
        if not (path := self.work / f"{self.source.name}.txt").exists():
            model = AutoModelForCausalLM.from_pretrained(self.source).to(DEVICE)
            tokenizer = AutoTokenizer.from_pretrained(self.source)
            # A model may write a NUL, which quantd takes for a sign of a binary file.
            path.write_text(sampled_text(model, tokenizer, TOKENS, seed=0).replace("\0", ""))
        return path

    def text_flags(self) -> str:
        path = self.sampled()
        return f"--calibration {path} --calibration-tokens {TOKENS} --sequence-length {WINDOW}"

    def load(self, decoded: Path) -> Any:
        tensors: dict[str, torch.Tensor] = {}
        for path in decoded.glob("*.safetensors"):
            tensors |= load_file(path, DEVICE)
        config = AutoConfig.from_pretrained(self.source)
        config.tie_word_embeddings &= "lm_head.weight" not in tensors
        model, found = type(self.original).from_pretrained(
            None,
            config=config,
            state_dict=with_stacks(tensors),
            dtype=torch.float32,
            device_map=DEVICE,
            output_loading_info=True,
        )
        assert not found["missing_keys"], found
        return model

    def measure(self, model: Any) -> str:
        by_window = {
            name: (before.exp() * (before - self.predict(model, name))).sum(-1).mean(-1)
            for name, before in self.expected.items()
        }
        each = ", ".join(f"{name} {values.mean():.4g}" for name, values in by_window.items())
        whole = torch.cat(list(by_window.values()))
        return f"KL {whole.mean():.4g} ({each}), worst window {whole.max():.3f}"

    def job(self, flags: str) -> str:
        words = (flags.replace("TEXT", self.text_flags()) if "TEXT" in flags else flags).split()
        with tempfile.TemporaryDirectory() as folder:
            result, decoded, report = (Path(folder, name) for name in ("q", "f32", "report.json"))
            start = time.perf_counter()
            words += ["--runtime", "vllm", "--report", str(report)]
            run(BINARY, "quantize", self.source, "-o", result, *words)
            taken = time.perf_counter() - start
            run(BINARY, "quantize", result, "-o", decoded, "--scheme", "f32")
            own = json.loads(report.read_text())
            stages = ", ".join(f"{it['stage']} {it['seconds']:.1f}" for it in own["stages"])
            reported = own.get("model_quality", {}).get("kl_divergence")
            measured = self.measure(self.load(decoded))
            return f"{flags}: {taken:.1f} s ({stages}), {measured}; its report has {reported}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("wikitext", "work", "model"):
        parser.add_argument(name, type=Path)
    parser.add_argument("jobs", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    given.work.mkdir(exist_ok=True)
    bench = Bench(given.wikitext, given.work, given.model)
    for flags in given.jobs:
        print(bench.job(flags), flush=True)

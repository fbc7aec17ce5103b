"""The KL divergence of W8A8 and W4A4 results, from quantd and from llm-compressor.

Usage: python -m benches.quality.activations WIKITEXT_FOLDER WORK_FOLDER MODEL_FOLDER [OPTIONS]

Both tools calibrate on the same tokens, which the model has written, and are measured on the texts
of `released_quality`. The judge runs both in F32, and rounds the input of every quantized layer as
vLLM does. A recipe that is marked "online" has the server transform activations for every token,
which the others do not. llm-compressor needs the transformers that `.ci/run peer` installs for it.
"""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.quantization import disable_quantization, preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modeling.moe.linearize import linearize_moe
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.transform import QuIPModifier, SmoothQuantModifier, SpinQuantModifier
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benches.common.judge import WINDOW
from benches.quality.released_quality import DEVICE, TOKENS, Bench
from support.harness import BINARY, run

# Each kind has quantd's scheme, llm-compressor's preset, and its observer by importance.
KINDS = {
    "w8a8": ("int8", "W8A8", "imatrix_mse"),
    "w4a4": ("nvfp4", "NVFP4", "nvfp4_expanded_imatrix"),
}
JOBS = ["--effort calibrated", "--effort calibrated --rotate", "--effort best --rotate"]
IGNORED = ["lm_head", "re:.*router.*", "re:.*mlp.gate$"]
NVFP4_GROUP = 16
PEER_BATCH = 32

# This maps each quantized layer's name to the global scale of its inputs, which only NVFP4 has.
Layers = dict[str, float | None]


def in_int8(values: torch.Tensor) -> torch.Tensor:
    step = values.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (values / step).round() * step


def in_nvfp4(values: torch.Tensor, global_scale: float) -> torch.Tensor:
    groups = values.reshape(*values.shape[:-1], values.shape[-1] // NVFP4_GROUP, NVFP4_GROUP)
    scales = (groups.abs().amax(-1, keepdim=True) / 6 * global_scale).clamp(max=448)
    step = scales.to(torch.float8_e4m3fn).float() / global_scale
    levels = (groups / step.clamp(min=1e-30)).clamp(-6, 6)
    spacing = torch.where(levels.abs() < 2, 0.5, torch.where(levels.abs() < 4, 1.0, 2.0))
    return ((levels / spacing).round() * spacing * step).flatten(-2)


def round_input(global_scale: float | None, _layer: Any, inputs: Any) -> torch.Tensor:
    return in_int8(inputs[0]) if global_scale is None else in_nvfp4(inputs[0], global_scale)


def transforms(kind: str, config: Any) -> dict[str, Callable[[], list[Any]]]:
    """What llm-compressor can do before GPTQ, by the name of the recipe."""
    common = math.gcd(config.hidden_size, config.intermediate_size)
    widest = common & -common

    def spin(rotations: list[str], block: int) -> list[Any]:
        return [SpinQuantModifier(rotations=rotations, transform_block_size=block)]

    def quip(block: int) -> list[Any]:
        return [QuIPModifier(rotations=["v"], transform_block_size=block, ignore=IGNORED)]

    recipes: dict[str, Callable[[], list[Any]]] = {
        "gptq": list,
        "smoothquant-0.5": lambda: [SmoothQuantModifier(smoothing_strength=0.5)],
        "smoothquant-0.8": lambda: [SmoothQuantModifier(smoothing_strength=0.8)],
    }
    # A block of one group keeps an outlier from raising the scales of the other groups.
    for block in [widest, NVFP4_GROUP] if kind == "w4a4" else [widest]:
        recipes[f"spinquant-{block}"] = partial(spin, ["R1", "R2"], block)
        recipes[f"spinquant-{block}-online"] = partial(spin, ["R1", "R2", "R4"], block)
        recipes[f"quip-{block}-online"] = partial(quip, block)
    return recipes


class Comparison:
    def __init__(self, bench: Bench, tokens: int) -> None:
        self.bench = bench
        self.tokenizer = AutoTokenizer.from_pretrained(bench.source)
        text = bench.sampled().read_text()
        read = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        self.rows = torch.tensor(read["input_ids"][:tokens]).view(-1, WINDOW)
        # From a longer text, quantd would take passages throughout.
        self.text = bench.work / f"{bench.source.name}-{tokens}.txt"
        if not self.text.exists():
            self.text.write_text(text[: read["offset_mapping"][tokens - 1][1]])

    def judge(self, model: Any, layers: Layers) -> str:
        assert layers, "no layer is quantized"
        torch.backends.cuda.matmul.allow_tf32 = False
        weights_alone = self.bench.measure(model).partition(" (")[0]
        for name, global_scale in layers.items():
            # This hook comes last, and so sees what any online transform has made of the input.
            model.get_submodule(name).register_forward_pre_hook(partial(round_input, global_scale))
        measured = self.bench.measure(model)
        return f"{measured}; {len(layers)} layers; with inputs in floats {weights_alone}"

    def ours(self, kind: str, flags: str) -> str:
        words = ["--scheme", KINDS[kind][0], "--activations", "dynamic", "--runtime", "vllm"]
        words += ["--calibration", str(self.text), "--sequence-length", str(WINDOW)]
        words += ["--calibration-tokens", str(self.rows.numel()), *flags.split()]
        with tempfile.TemporaryDirectory() as folder:
            result, decoded = Path(folder, "q"), Path(folder, "f32")
            start = time.perf_counter()
            run(BINARY, "quantize", self.bench.source, "-o", result, *words)
            taken = time.perf_counter() - start
            run(BINARY, "quantize", result, "-o", decoded, "--scheme", "f32")
            model = self.bench.load(decoded)
            linearize_moe(model)
            return f"{taken:.1f} s, {self.judge(model.to(DEVICE), stored_layers(result))}"

    def theirs(self, kind: str, before: list[Any], weighs: bool) -> str:
        _, preset, observer = KINDS[kind]
        scheme = preset_name_to_scheme(preset, ["Linear"])
        if weighs:
            scheme.weights.observer = observer
        # In BF16, the weights that GPTQ leaves in the model would be rounded a second time.
        model = AutoModelForCausalLM.from_pretrained(self.bench.source, dtype=torch.float32)
        columns = {"input_ids": self.rows, "attention_mask": torch.ones_like(self.rows)}
        start = time.perf_counter()
        torch.backends.cuda.matmul.allow_tf32 = True
        oneshot(
            model=model.to(DEVICE),
            processor=self.tokenizer,
            dataset=Dataset.from_dict(columns),
            recipe=[*before, GPTQModifier(config_groups={"all": scheme}, ignore=IGNORED)],
            num_calibration_samples=len(self.rows),
            batch_size=min(len(self.rows), PEER_BATCH),
            sequential_offload_device=DEVICE,
        )
        taken = time.perf_counter() - start
        model.apply(disable_quantization)
        layers = {
            name: float(layer.input_global_scale) if kind == "w4a4" else None
            for name, layer in model.named_modules()
            if getattr(layer, "quantization_scheme", None)
        }
        return f"{taken:.1f} s, {self.judge(model.to(DEVICE), layers)}"


def stored_layers(result: Path) -> Layers:
    config = json.loads((result / "config.json").read_text())["quantization_config"]
    assert all(group["input_activations"] for group in config["config_groups"].values()), config
    tensors: dict[str, torch.Tensor] = {}
    for path in result.glob("*.safetensors"):
        tensors |= load_file(path)
    layers: Layers = {}
    for name in tensors:
        if name.endswith(".weight_scale"):
            layer = name.removesuffix(".weight_scale")
            scale = tensors.get(f"{layer}.input_global_scale")
            layers[layer] = None if scale is None else float(scale)
    return layers


def report(name: str, measure: Callable[[], str]) -> None:
    """A recipe that does not suit the model should not cost the figures of the others."""
    try:
        outcome = measure()
    except Exception as error:
        outcome = f"failed: {getattr(error, 'stderr', None) or repr(error)}"
    print(f"{name}: {outcome}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("wikitext", "work", "model"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--tokens", type=int, default=TOKENS, help=f"a multiple of {WINDOW}")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--jobs", nargs="*", default=JOBS, help="quantd's flags for each job")
    parser.add_argument(
        "--recipes", nargs="*", help="the starts of llm-compressor's recipes' names"
    )
    parser.add_argument(
        "--observers", nargs="+", choices=["minmax", "imatrix"], default=["minmax", "imatrix"]
    )
    given = parser.parse_args()
    given.work.mkdir(exist_ok=True)
    comparison = Comparison(Bench(given.wikitext, given.work, given.model), given.tokens)
    for kind in given.kinds:
        for flags in given.jobs:
            report(f"{kind}, quantd {flags}", partial(comparison.ours, kind, flags))
        for recipe, before in transforms(kind, comparison.bench.original.config).items():
            if given.recipes is not None and not recipe.startswith(tuple(given.recipes)):
                continue
            for observer in given.observers:
                measure = partial(comparison.theirs, kind, before(), observer == "imatrix")
                report(f"{kind}, llm-compressor {recipe}, {observer}", measure)


if __name__ == "__main__":
    main()

"""Calibration on the first layers of a released model with experts, whose sinks are real.

Least squares that weigh an expert's tokens only by their routes fail on this model and text.
"""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from support.command_line import edit_json, quantize
from support.harness import GRANITE, model_folder

# The sixth layer makes the sinks, and the seventh is the first to attend to them.
LAYERS = 7
JARGON = Path("/usr/share/doc/jargon-text/jargon.txt.gz")


def first_layers(folder):
    release = model_folder(GRANITE)
    shutil.copytree(release, folder, ignore=shutil.ignore_patterns("model*"))
    edit_json(folder / "config.json", num_hidden_layers=LAYERS)
    tensors = load_file(release / "model.safetensors")
    later = tuple(f"model.layers.{layer}." for layer in range(LAYERS, 100))
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(later)}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.released
def test_granites_first_layers_lose_far_less_than_with_plain_rounding(tmp_path):
    # The Jargon File's entries, from Debian's jargon-text, without their line breaks and indents.
    entries = " ".join(gzip.decompress(JARGON.read_bytes()).decode().split())[200_000:1_000_000]
    (tmp_path / "prose.txt").write_text(entries)
    flags = ["--runtime", "vllm", "--scheme", "int4", "--calibration", tmp_path / "prose.txt"]
    flags += ["--calibration-tokens", "16384", "--sequence-length", "512", "--effort", "auto"]
    report = quantize(first_layers(tmp_path / "model"), tmp_path / "result", *flags)
    quality = report["model_quality"]
    moved = max(tensor["relative_error"] or 0 for tensor in report["tensors"])
    print(json.dumps(quality), f"a matrix moved by {moved:.2f} of its size at most")
    assert (report["effort"], report["calibration"]["tokens"]) == ("calibrated", 16384)
    assert quality["kl_divergence"] <= 0.35 * quality["plain_kl_divergence"]
    assert moved <= 1

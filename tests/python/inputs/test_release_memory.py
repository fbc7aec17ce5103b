"""A 4-bit release goes to GGUF in the memory of any job, and with no copy of it in floats."""

import json
import subprocess
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from support.harness import BINARY
from support.models import families
from support.models.quantized_releases import STYLES, compress, describe
from support.models.tiny_tokenizer import write_tokenizer

SETTINGS = dict(
    vocab_size=384,
    hidden_size=1024,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=1,
    head_dim=64,
    num_experts=64,
    norm_topk_prob=True,
    moe_intermediate_size=512,
)


def write_model(folder, style):
    """403 million weights in experts, all alike, which a `style` quantizes."""
    with torch.device("meta"):
        model = families.build("qwen3_moe", SETTINGS, torch.bfloat16)
    made, tensors = {}, {}
    for name, like in families.disk_layouts.stored_tensors(model, "split").items():
        is_quantized = style is not None and ".experts." in name
        if (like.shape, is_quantized) not in made:
            parts = {"weight": (0.02 * torch.randn(like.shape)).bfloat16()}
            if is_quantized:
                coding = next(iter(style.codings.values()))
                parts = style.rename(compress(parts["weight"], coding, torch.tensor(0.2)))
            made[like.shape, is_quantized] = parts
        module = name.removesuffix("weight")
        tensors |= {module + key: it.clone() for key, it in made[like.shape, is_quantized].items()}
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    write_tokenizer(folder, SETTINGS["vocab_size"], "qwen3_moe")
    if style is not None:
        describe(folder, style)
    return folder


def figure(path, key):
    lines = Path(path).read_text().splitlines()
    return max((int(line.split()[1]) for line in lines if line.startswith(key)), default=0)


def measured(folder):
    """The job's peak memory, and the bytes that it wrote to anything but its result."""
    output, report = folder.with_suffix(".gguf"), folder.with_suffix(".json")
    command = [BINARY, "quantize", folder, "-o", output, "--device", "cpu", "--json"]
    with report.open("w") as printed:
        job = subprocess.Popen([*command, "--scheme", "q4_0", "--effort", "fast"], stdout=printed)
        peak = 0
        # A process that has ended has no memory, and keeps its counts until it is waited for.
        while now := figure(f"/proc/{job.pid}/status", "VmHWM"):
            peak = now << 10
            time.sleep(0.01)
        written = figure(f"/proc/{job.pid}/io", "wchar")
        assert job.wait() == 0
    size = output.stat().st_size
    assert written >= size
    scratch = written - size - report.stat().st_size
    given = json.loads(report.read_text())["summary"]["original_bytes"]
    print(f"{folder.name}: {given=} {size=} {peak=} {scratch=}")
    return peak, scratch


@pytest.mark.slow
def test_a_release_takes_the_memory_and_the_disk_of_a_job_on_floats(tmp_path):
    usual_peak, _ = measured(write_model(tmp_path / "floats", None))
    for style in ("kimi_k25", "modelopt"):
        peak, scratch = measured(write_model(tmp_path / style, STYLES[style]))
        assert peak < usual_peak + (32 << 20)
        assert scratch < 1 << 20

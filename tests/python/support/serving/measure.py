"""Makes a result, serves it in vLLM on a GPU, and measures its predictions.

Measurements are kept as files in QUANTD_TEST_SERVED, since several processes share them. Empty that
folder to measure again. QUANTD_TEST_VLLM_PYTHON names the interpreter that has vLLM.
"""

import functools
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from support.harness import BINARY, ROOT, model_folder
from support.models import families
from support.serving import reference
from support.serving.cases import RELEASED, SCHEMES, TINY, Case

MEASUREMENTS = Path(os.environ.get("QUANTD_TEST_SERVED", ROOT / "target/served"))


@functools.cache
def engine():
    command = [os.environ["QUANTD_TEST_VLLM_PYTHON"], Path(__file__).with_name("engine.py")]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def serve(folder, settings, tokens, scratch):
    """Leaves vLLM's predictions and its log in `scratch`. Returns whether it served the folder."""
    save_file({"tokens": tokens}, scratch / "tokens")
    request = {"folder": str(folder), "settings": settings, "scratch": str(scratch)}
    print(json.dumps(request), file=engine().stdin, flush=True)
    return int(engine().stdout.readline()) == 0


def quantd(*arguments, **options):
    flags = [
        f"--{key.replace('_', '-')}={value if isinstance(value, str | Path) else json.dumps(value)}"
        for key, value in options.items()
    ]
    done = subprocess.run([BINARY, *arguments, "--json", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def original_of(model):
    if model in RELEASED:
        return model_folder(RELEASED[model])
    folder = MEASUREMENTS / "models" / model
    with FileLock(f"{folder}.lock"):
        return folder if folder.exists() else families.write(model, folder, TINY[model])


def quantize(case, original, scratch):
    """Writes `result` and its `decoded` copy. Released models get the default effort."""
    (scratch / "text").write_text(reference.TEXT)
    options = (
        {"device": "cuda"} if case.model in RELEASED else {"device": "cpu", "effort": "search"}
    )
    options |= {"format": "compressed-tensors"} | SCHEMES[case.scheme]
    options |= {"evaluation_text": scratch / "text", "sequence_length": reference.LENGTH}
    if case.scheme == "budget":
        narrow = quantd("plan", original, format="compressed-tensors", scheme="int4")
        options["target_bytes"] = int(1.15 * narrow["output_bytes"])
    report = quantd("quantize", original, output=scratch / "result", **options)
    quantd("quantize", scratch / "result", output=scratch / "decoded", scheme="f32", device="cpu")
    return report


def rounds_activations(folder):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    groups = config["config_groups"].values()
    return "kv_cache_scheme" in config or any("input_activations" in group for group in groups)


def measure(case, scratch):
    folder = original = original_of(case.model)
    found, decoded = {}, None
    if case.scheme:
        report = quantize(case, original, scratch)
        folder, decoded = scratch / "result", scratch / "decoded"
        found["claim"] = next(fit for fit in report["runtimes"] if fit["runtime"] == "vllm")
        found["reported"] = report["model_quality"]
        found["rounds_activations"] = rounds_activations(folder)
    tokens = reference.evaluated_tokens(original)
    found["is_served"] = serve(folder, case.engine_settings(), tokens, scratch)
    shutil.copy(scratch / "log", MEASUREMENTS / f"{case}.log")
    if not found["is_served"]:
        return found
    served = load_file(scratch / "served")
    with safe_open(scratch / "served", "pt") as file:
        found |= file.metadata()
    found |= reference.quality(reference.load(original), tokens, served)
    found["distance"] = reference.distance(reference.load(original, decoded), tokens, served)
    torch.cuda.empty_cache()
    return found


def path_of(case):
    return MEASUREMENTS / f"{case}.json"


def is_measured(case):
    return path_of(case).exists()


def measured(case):
    path = path_of(case)
    with FileLock(f"{path}.lock"), tempfile.TemporaryDirectory() as scratch:
        if not path.exists():
            path.write_text(json.dumps(measure(case, Path(scratch))))
        return json.loads(path.read_text())


def assert_served_as_evaluated(case):
    found, control = measured(case), measured(Case(case.model))
    assert found["claim"]["loads"], found["claim"]
    assert found["is_served"], f"see {MEASUREMENTS / str(case)}.log"
    reported = found["reported"]
    # Equal perplexities show that quantd and the test ran the same tokens.
    assert found["original_perplexity"] == pytest.approx(reported["original_perplexity"], rel=0.01)
    # This kernel rounds the activations to FP8 even if the result does not ask for it.
    if found["rounds_activations"] or "HummingMxFp4LinearKernel" in found["kernels"]:
        assert found["kl_divergence"] == pytest.approx(reported["kl_divergence"], rel=0.15)
    else:
        assert found["distance"] <= 2 * control["distance"]

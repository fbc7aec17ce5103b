"""The time and the KL divergence of each way to calibrate a model, with no text given.

Usage: python -m benches.quality.efforts cpu|cuda MODEL_FOLDER TEXTS_FOLDER [JOB...]

A JOB is SCHEME:EFFORT:TOKENS:TEXT, and `benches.common.judge` writes the texts.
Each job has a new checkpoint, and so samples its own text.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benches.common.judge import Judge, describe
from support.harness import Server, serve

CASES = [
    "int4:calibrated:16384:sampled",
    "int4:calibrated:16384:builtin",
    "int4:calibrated:131072:sampled",
    "int4:best:131072:sampled",
    "int4:best:524288:sampled",
]


def measure(server: Server, judge: Judge, source: Path, case: str) -> None:
    scheme, effort, tokens, text = case.split(":")
    options = {
        "scheme": scheme,
        "effort": effort,
        "calibration_tokens": tokens,
        "calibration": text,
    }
    checkpoint = server.upload(source)
    start = time.perf_counter()
    job = server.run(checkpoint, format="compressed-tensors", **options)
    taken = time.perf_counter() - start
    stages = server.report(job).get("stages", [])
    parts = ", ".join(f"{stage['stage']} {stage['seconds']:.1f}" for stage in stages)
    decoded = server.run(job["output_checkpoint_id"], scheme="f32")
    with tempfile.TemporaryDirectory() as folder:
        result = server.download(decoded, Path(folder))
        found = judge(AutoModelForCausalLM.from_pretrained(result, dtype=torch.float32))
    print(f"{case}: {taken:.1f} s ({parts}), {describe(found)}", flush=True)


if __name__ == "__main__":
    device, model = sys.argv[1], Path(sys.argv[2])
    texts = {path.stem: path.read_text() for path in sorted(Path(sys.argv[3]).glob("*.txt"))}
    judging = Judge(model, texts, device)
    with serve(device=device) as running:
        # This compiles the kernels.
        running.run(model, scheme="int4", effort="best", calibration_tokens=256, sequence_length=16)
        for chosen in sys.argv[4:] or CASES:
            measure(running, judging, model, chosen)

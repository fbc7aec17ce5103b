"""Three calibrated and evaluated GGUFs of SmolLM2 and a LoRA: one batch beside three first jobs.

Usage: python -m benches.speed.batch cpu|cuda [WORKERS [MODEL_FOLDER]]

Each request brings the files anew, so no job finds the notes of an earlier one. The first jobs are
sent one after the other, and then all at once.
"""

import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from support.harness import (
    SMOLLM2,
    Server,
    file_fields,
    form,
    model_folder,
    seconds,
    serve,
    write_safetensors,
)

SCHEMES = ["q8_0", "q4_k_m", "q4_0"]
OPTIONS = {"effort": "calibrated", "evaluate": True, "cache": False}
RANK = 8


def write_lora(model: Path, folder: Path) -> list[str]:
    """Returns curl's arguments for it."""
    config = json.loads((model / "config.json").read_text())
    draws = 0.01 * np.random.default_rng(0).standard_normal(9973, dtype=np.float32)
    shapes = {"A": [RANK, config["hidden_size"]], "B": [config["hidden_size"], RANK]}
    factors = {
        f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{half}.weight": (
            "F32",
            shape,
            draws,
        )
        for layer in range(config["num_hidden_layers"])
        for half, shape in shapes.items()
    }
    write_safetensors(folder / "adapter_model.safetensors", factors)
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return [field.replace("file=@", "adapter=@") for field in file_fields(folder)]


def main(server: Server, files: list[str]) -> None:
    def submit(route: str, **options: Any) -> None:
        done = server.call(f"/{route}?wait=3600", *form(OPTIONS | options), *files)
        if done["state"] != "succeeded":
            raise RuntimeError(done)
        for job in done.get("jobs", [done]):
            stages = server.report(job)["stages"]
            print(
                f"  {job['name']}:", ", ".join(f"{s['stage']} {s['seconds']:.2f}" for s in stages)
            )

    def first_jobs(at_once: int) -> None:
        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(lambda scheme: submit("jobs", scheme=scheme), SCHEMES))

    jobs = [{"scheme": scheme} for scheme in SCHEMES]
    if sys.argv[1] == "cuda":
        # This compiles the kernels.
        submit("batches", jobs=jobs, calibration_tokens=256)
    batch = seconds(lambda: submit("batches", jobs=jobs))
    print(f"the batch: {batch:.1f} s", flush=True)
    for at_once in (1, 3):
        separate = seconds(lambda: first_jobs(at_once))  # noqa: B023
        print(
            f"{at_once} at a time: {separate:.1f} s; the batch takes {batch / separate:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    source = Path(sys.argv[3]) if sys.argv[3:] else model_folder(SMOLLM2)
    workers = sys.argv[2] if sys.argv[2:] else "1"
    with (
        tempfile.TemporaryDirectory() as scratch,
        serve("--workers", workers, device=sys.argv[1]) as running,
    ):
        main(running, file_fields(source) + write_lora(source, Path(scratch)))

"""The size of SmolLM2 in each usual scheme, and its KL divergence as `evaluate=true` reports it.

Usage: python benches/schemes.py [cpu|cuda]
"""

import sys
from typing import Any

from harness import SMOLLM2, model_folder, serve

PRECISE = ["int8", "fp8", "q8_0", "q6_k"]
COARSE = ["q5_k_m", "q4_k_m", "q4_0", "q3_k_m", "int4", "nvfp4", "mxfp4"]


def divergence(job: Any) -> str:
    return f"{job['model_quality']['kl_divergence']:.2g}"


if __name__ == "__main__":
    with serve(device=sys.argv[1] if sys.argv[1:] else "cpu") as server:
        checkpoint = server.upload(model_folder(SMOLLM2))
        for scheme in PRECISE + COARSE:
            options: dict[str, Any] = {"scheme": scheme, "evaluate": True}
            options |= {} if scheme.startswith("q") else {"format": "compressed-tensors"}
            jobs = [server.run(checkpoint, **options)]
            if scheme in COARSE:
                jobs.append(server.run(checkpoint, **options, effort="calibrated"))
            megabytes = jobs[0]["summary"]["output_bytes"] / 1e6
            print(f"{scheme}: {megabytes:.0f} MB, KL", *map(divergence, jobs), flush=True)

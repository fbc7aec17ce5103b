"""The size of SmolLM2 in each usual scheme, and its KL divergence as `evaluate=true` reports it.

Usage: python -m benches.quality.schemes [cpu|cuda]
"""

import sys
from typing import Any

from support.harness import SMOLLM2, model_folder, serve

SCHEMES = [
    "int8",
    "fp8",
    "q8_0",
    "q6_k",
    "q5_k_m",
    "q4_k_m",
    "q4_0",
    "q3_k_m",
    "int4",
    "nvfp4",
    "mxfp4",
]


if __name__ == "__main__":
    with serve(device=sys.argv[1] if sys.argv[1:] else "cpu") as server:
        checkpoint = server.upload(model_folder(SMOLLM2))
        for scheme in SCHEMES:
            options: dict[str, Any] = {"scheme": scheme, "evaluate": True}
            options |= {} if scheme.startswith("q") else {"format": "compressed-tensors"}
            job = server.run(checkpoint, **options, effort="auto")
            quality, megabytes = job["model_quality"], job["summary"]["output_bytes"] / 1e6
            plain = quality.get("plain_kl_divergence", quality["kl_divergence"])
            figures = f"KL {quality['kl_divergence']:.2g}, {quality['grade']}, plainly {plain:.2g}"
            print(f"{scheme}: {megabytes:.0f} MB, {figures}", flush=True)

"""Digests of the plan and of the files of a job in each format, for each tiny model.

Usage: python -m support.recorded

That writes the record again, which is right only after a change that is meant to alter plans or
bytes, or after a tiny model has changed.
"""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

from support.harness import ROOT, Server, form, serve
from support.models.families import family_folder
from support.models.family_table import FAMILIES

RECORD = ROOT / "tests/fixtures/digests.json"
KEPT = {"match": "*.layers.0.*.{o,out}_proj.weight", "scheme": "keep"}
EIGHT_BITS = {"match": "*.layers.*.{[qkv],qkv,q_b,in,gate,up}_proj.weight", "scheme": "int8"}
JOBS = {
    "safetensors": {"scheme": "int4"},
    "burnpack": {"format": "burnpack", "scheme": "int8"},
    "compressed-int4": {"format": "compressed-tensors", "scheme": "int4"},
    "compressed-nvfp4": {"format": "compressed-tensors", "scheme": "nvfp4"},
    "compressed-mixed": {
        "format": "compressed-tensors",
        "scheme": "fp8",
        "rules": [KEPT, EIGHT_BITS],
    },
    "gguf": {"format": "gguf", "scheme": "q4_k_m"},
    "mlx": {"format": "mlx", "scheme": "int4"},
}
# Estimates follow the machine, and the wording of messages is free to change.
UNRECORDED = {"estimated_seconds", "estimated_for", "message", "quantization_config"}


def portable_values(name: str, dtype: str, size: int) -> bytes:
    """PyTorch's random values may differ between processors, and a hash's do not."""
    noise = hashlib.shake_128(name.encode()).digest(size)
    if dtype == "U8" and "scale" in name:
        return (np.frombuffer(noise, "u1") % 8 + 118).tobytes()
    if dtype in ("U8", "F8_E4M3"):
        # Clearing one bit of the exponent leaves out NaN.
        return (np.frombuffer(noise, "u1") & 0xF7).tobytes()
    words = np.frombuffer(noise, "<u2").copy()
    # The last word of a BF16 or an F32 has the exponent, which becomes one of -7 to -4.
    step = {"BF16": 1, "F32": 2}[dtype]
    kept_bits = 0x01FF if "scale" in name else 0x81FF
    words[step - 1 :: step] = words[step - 1 :: step] & kept_bits | 0x3C00
    return words.tobytes()


def portable_model(name: str, folder: Path) -> Path:
    """A copy of a tiny model whose bytes are the same on every machine."""
    shutil.copytree(family_folder(name), folder, ignore=shutil.ignore_patterns("logits"))
    stored = bytearray((folder / "model.safetensors").read_bytes())
    start = 8 + int.from_bytes(stored[:8], "little")
    for key, tensor in json.loads(stored[8:start]).items():
        if tensor.get("dtype", "I64") != "I64":
            first, end = tensor["data_offsets"]
            stored[start + first : start + end] = portable_values(key, tensor["dtype"], end - first)
    (folder / "model.safetensors").write_bytes(stored)
    config = json.loads((folder / "config.json").read_text())
    config.pop("transformers_version", None)
    (folder / "config.json").write_text(json.dumps(config, sort_keys=True))
    return folder


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def outcome(server: Server, checkpoint: str, options: dict[str, object]) -> str:
    options = options | {"effort": "search"}
    answer = server.curl("/plans", *form({"checkpoint_id": checkpoint, **options}))
    plan = json.loads(
        answer, object_hook=lambda part: {k: part[k] for k in part.keys() - UNRECORDED}
    )
    plan["runtimes"] = [fit["runtime"] for fit in plan["runtimes"] if fit["loads"]]
    if not plan["runnable"]:
        return f"{digest(plan)} refused"
    job = server.run(checkpoint, **options)
    server.delete(job)
    return f"{digest(plan)} {digest({file['path']: file['sha256'] for file in job['files']})}"


def outcomes(server: Server, name: str) -> dict[str, str]:
    """For each job, the digest of its plan and then that of its files."""
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = server.upload(portable_model(name, Path(scratch, name)))
    return {job: outcome(server, checkpoint, options) for job, options in JOBS.items()}


if __name__ == "__main__":
    with serve() as running:
        lines = [f"{json.dumps(name)}: {json.dumps(outcomes(running, name))}" for name in FAMILIES]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")

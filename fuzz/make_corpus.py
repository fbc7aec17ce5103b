"""Writes small valid files for the fuzzers to start from.

Usage: PYTHONPATH=benches python fuzz/make_corpus.py
"""

import shutil
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

import ggml
from harness import serve

CORPUS = Path(__file__).parent / "corpus"
CUSTOM = {
    "value": "q4s",
    "block": [2, 4],
    "scale_type": "f16",
    "global_scale": True,
    "packed_axis": 1,
}
JOBS: list[dict[str, Any]] = [
    {"scheme": "int4", "symmetric": False},
    {"scheme": "nvfp4"},
    {"scheme": "custom", "custom": CUSTOM},
    {"scheme": "custom", "custom": CUSTOM, "format": "burnpack"},
    {"format": "burnpack"},
    {"scheme": "int4", "symmetric": False, "format": "compressed-tensors"},
    {"scheme": "fp8_block", "format": "compressed-tensors"},
    {"scheme": "nvfp4", "format": "compressed-tensors"},
]


def main(folder: Path) -> None:
    for target in ("headers", "archives", "pickle"):
        (CORPUS / target).mkdir(parents=True, exist_ok=True)
    save_file(
        {"l.0.weight": torch.randn(2, 32), "n": torch.tensor(1)}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text("{}")
    shutil.copy(folder / "model.safetensors", CORPUS / "headers")
    with serve() as server:
        for number, options in enumerate(JOBS):
            job = server.run(folder, **options)
            route = f"/jobs/{job['id']}/files/{job['files'][0]['path']}"
            server.curl(route, "-o", str(CORPUS / f"headers/{number}"))

        floats = ggml.write_floats(
            CORPUS / "headers/floats", {"w.weight": torch.randn(2, 256).numpy()}
        )
        for scheme in ("q4_k", "tq1_0"):
            job = server.run(floats, scheme=scheme)
            server.curl(
                f"/jobs/{job['id']}/files/model.gguf", "-o", str(CORPUS / "headers" / scheme)
            )

    for kind in ("zip", "gztar"):
        shutil.make_archive(str(CORPUS / "archives/folder"), kind, folder)
    for layout in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        with tarfile.open(CORPUS / f"archives/{layout}.tar", "w", format=layout) as archive:
            archive.add(folder / "config.json", "long/" * 25 + "config.json")

    layer = torch.nn.Linear(3, 2)
    views = {"t": layer.weight.data.t(), "tied": layer.weight.data.t(), "row": layer.weight.data[1]}
    nested = {
        "model": layer.state_dict(),
        "adam": {"state": {0: torch.ones(1)}, "param_groups": []},
    }
    for name, saved in {"views": views, "nested": nested, "module": layer}.items():
        for protocol, zipped in ((2, True), (2, False), (4, False)):
            path = CORPUS / f"pickle/{name}-{protocol}-{zipped}"
            torch.save(saved, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

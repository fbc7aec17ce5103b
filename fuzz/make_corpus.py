"""Writes small valid files for the fuzzers to start from.

Usage: PYTHONPATH=tests/python python fuzz/make_corpus.py

With QUANTD_TEST_FAMILIES, it also takes the configuration of each tiny model in that folder.
"""

import json
import os
import shutil
import struct
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import sentencepiece
import torch
from safetensors.torch import save_file

from support import ggml
from support.harness import ROOT, serve

CORPUS = Path(__file__).parent / "corpus"
MODELS = ROOT / "tests/fixtures/models"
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


def write_side_files(folder: Path) -> None:
    for config in MODELS.glob("*/config.json"):
        shutil.copy(config, CORPUS / "config" / config.parent.name)
    for number, config in enumerate(
        Path(os.environ.get("QUANTD_TEST_FAMILIES", folder)).glob("*/config.json")
    ):
        shutil.copy(config, CORPUS / f"config/{number}")

    tokenizer = json.loads((MODELS / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = dict(list(tokenizer["model"]["vocab"].items())[:20]) | {"ab": 20}
    tokenizer["added_tokens"] = [{"id": 21, "content": "<s>", "special": True}]
    for falls_back, merge in ((False, "a b"), (True, ["a", "b"])):
        tokenizer["model"] |= {"byte_fallback": falls_back, "merges": [merge]}
        (CORPUS / f"tokenizer/{falls_back}").write_text(json.dumps(tokenizer))
    with (CORPUS / "sentencepiece/model").open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            input=ROOT / "LICENSE",
            model_writer=model,
            vocab_size=100,
            normalization_rule_name="identity",
        )

    sums = torch.rand(1, 32).numpy()
    ggml.write_floats(CORPUS / "imatrix/gguf", {"w.weight.in_sum2": sums})
    (CORPUS / "imatrix/legacy").write_bytes(
        struct.pack("<II1sII", 1, 1, b"w", 1, 32) + sums.tobytes()
    )
    for name in ("floats", "q4_k", "tq1_0"):
        (CORPUS / "gguf" / name).write_bytes((CORPUS / "headers" / name).read_bytes()[4:])


def main(folder: Path) -> None:
    for target in (CORPUS.parent / "src/bin").iterdir():
        (CORPUS / target.stem).mkdir(parents=True, exist_ok=True)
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

    write_side_files(folder)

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

"""Writes small valid files for the fuzzers to start from.

Usage: PYTHONPATH=tests/python python fuzz/make_corpus.py

With QUANTD_TEST_FAMILIES, it also takes the configuration of each tiny model in that folder.
"""

import io
import json
import os
import shutil
import struct
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import sentencepiece
import torch
from safetensors.torch import save, save_file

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
GRAPH = """
<ir_version: 9, opset_import: ["" : 17]>
seed (float[batch, 64] x, int64[batch, 1] ids, bool[batch] flag) => (float[batch, 64] y) {
    looked_up = Gather(table, ids)
    image = Reshape(looked_up, shape)
    filtered = Conv(image, filters)
    flat = Flatten(filtered)
    mixed = MatMul(x, own)
    sum = Add(mixed, flat)
    hidden = Gemm<transB = 1>(sum, shared, bias)
    y = If(flag) <
        then_branch = one () => (float[batch, 64] a) { a = MatMul(hidden, shared) },
        else_branch = other () => (float[batch, 64] b) { b = Relu(hidden) }
    >
}
"""
SHAPES = dict.fromkeys(("table", "own", "shared"), (64, 64)) | {
    "filters": (64, 64, 1, 1),
    "bias": (64,),
}


def write_graphs(folder: Path) -> None:
    """With its weights outside, a model is nearly all structure. The target supplies their file."""
    model = onnx.parser.parse_model(GRAPH)
    arrays = {name: torch.randn(shape).numpy() for name, shape in SHAPES.items()}
    for name, array in (arrays | {"shape": np.array([-1, 64, 1, 1])}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    whole = model.SerializeToString()
    (CORPUS / "onnx/whole").write_bytes(whole)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    shutil.copy(folder / "model.onnx", CORPUS / "onnx/external")
    with serve() as server:
        for scheme in ("int8", "int4"):
            job = server.run(folder, scheme=scheme)
            server.curl(f"/jobs/{job['id']}/files/model.onnx", "-o", str(CORPUS / "onnx" / scheme))

    inputs = {"x": torch.randn(8, 64), "ids": torch.ones(8, 1).long(), "flag": torch.ones(8).bool()}
    files = {"safetensors": save(inputs)}
    for write in (np.savez, np.savez_compressed):
        buffer = io.BytesIO()
        write(buffer, x=inputs["x"], ids=inputs["ids"], flag=inputs["flag"])
        files[write.__name__] = buffer.getvalue()
    for name, samples in files.items():
        (CORPUS / "samples" / name).write_bytes(struct.pack("<I", len(whole)) + whole + samples)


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
    for write_seeds in (main, write_graphs):
        with tempfile.TemporaryDirectory() as scratch:
            write_seeds(Path(scratch))

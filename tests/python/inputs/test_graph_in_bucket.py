"""One ONNX file in a real S3 store, as a source."""

import numpy as np
import onnx
import onnx.parser
import pytest

from support.harness import serve
from support.services import BUCKET, eventually, s3_client, services


def store(s3, folder):
    for prefix in ("whole", "one"):
        for path in folder.iterdir():
            s3.put_object(Bucket=BUCKET, Key=f"{prefix}/{path.name}", Body=path.read_bytes())
    return True


def test_a_graph_brings_its_data_if_a_root_allows_that(tmp_path, monkeypatch):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 17]>'
        "policy (float[n, 128] x) => (float[n, 64] y) { y = MatMul(x, w) }"
    )
    weights = np.random.default_rng(0).standard_normal((128, 64), dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="its data")
    (tmp_path / "config.json").write_text("{}")
    with services() as (_, settings):
        # A store that has just started may stall while it makes its volumes.
        eventually("the files to be stored", lambda: store(s3_client(settings), tmp_path))
        roots = f"s3://{BUCKET}/whole,s3://{BUCKET}/one/model.onnx"
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        with serve("--source-root", roots) as server:
            job = server.call("/jobs?wait=60", f"-Fsource=s3://{BUCKET}/whole/model.onnx")
            assert job["state"] == "succeeded"
            fetched = server.call(f"/checkpoints/{job['checkpoint_id']}")["files"]
            assert [file["path"] for file in fetched] == ["its data", "model.onnx"]
            with pytest.raises(RuntimeError, match="source_not_allowed"):
                server.call("/jobs", f"-Fsource=s3://{BUCKET}/one/model.onnx")

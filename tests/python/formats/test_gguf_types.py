"""GGUF's types against the gguf package and llama.cpp's quantizer."""

import json
import struct

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from support import ggml
from support.gguf_errors import real_weights, squared_errors

SEARCHED = ggml.SEARCHED_TYPES + ggml.CODEBOOK_TYPES
TYPES = [*ggml.LEGACY_TYPES, *SEARCHED, *ggml.TERNARY_TYPES, "mxfp4"]


@pytest.fixture(scope="module")
def real():
    return real_weights()


@pytest.fixture(scope="module")
def weights(real):
    """Real rows, and those on which quantizers trip."""
    row = real[0]
    awkward = [row * 0, -0.0 * row, row * 1e-7, row * 1e3, abs(row) + 1, -abs(row), row * 0 + 0.37]
    ties = [np.sign(row), np.arange(256) / 2 - 63.5, np.eye(1, 256)[0]]
    return np.vstack([real[::97], *awkward, *ties]).astype(np.float32)


def quantize(server, tmp_path, tensors, scheme, **options):
    scheme = ggml.scheme_of(scheme)
    options |= {"scheme": scheme, "rules": [{"match": "*", "scheme": scheme}]}
    job = server.run(ggml.write_floats(tmp_path / "in.gguf", tensors), **options)
    return job, ggml.read(server.download(job, tmp_path / job["id"]) / "model.gguf")


@pytest.mark.parametrize("effort", ["fast", "search"])
@pytest.mark.parametrize("name", TYPES)
def test_the_gguf_package_decodes_to_our_values_and_our_report(
    server, tmp_path, weights, name, effort
):
    job, result = quantize(server, tmp_path, {"w.weight": weights}, scheme=name, effort=effort)
    theirs = gguf.dequantize(result["w.weight"].data, ggml.type_named(name))
    plain = server.download(server.run(job["output_checkpoint_id"], scheme="f32"), tmp_path / "f32")
    np.testing.assert_array_equal(load_file(plain / "model.safetensors")["w.weight"], theirs)
    rmse = np.sqrt(np.square(theirs - weights, dtype="f8").mean())
    assert job["summary"]["rmse"] == pytest.approx(rmse, rel=1e-3)
    assert not theirs[~weights.any(axis=1)].any()


@pytest.mark.parametrize("name", ggml.LEGACY_TYPES + ggml.TERNARY_TYPES)
def test_fast_gives_llama_cpps_bytes(server, tmp_path, weights, name):
    _, result = quantize(server, tmp_path, {"w.weight": weights}, scheme=name, effort="fast")
    np.testing.assert_array_equal(result["w.weight"].data, ggml.quantize(weights, name))


@pytest.mark.parametrize("name", SEARCHED)
def test_search_has_no_more_squared_error_than_llama_cpp(real, tmp_path, name):
    step = 64 if name in ggml.CODEBOOK_TYPES else 8
    ours, theirs = squared_errors(np.ascontiguousarray(real[::step]), name, tmp_path)
    assert ours <= theirs


@pytest.mark.parametrize("name", ggml.TERNARY_TYPES)
def test_ternary_weights_come_back_exactly(server, tmp_path, name):
    ternary = np.random.default_rng(0).integers(-1, 2, (8, 512)).astype(np.float32) * 0.0234375
    job, _ = quantize(server, tmp_path, {"w.weight": ternary}, scheme=name)
    assert job["summary"]["max_abs_error"] == 0


def test_each_expert_is_weighted_by_its_own_row_of_an_imatrix(server, tmp_path, real):
    experts, name = real[:128].reshape(2, 64, 256), "blk.0.ffn_up_exps.weight"
    importance = np.ones((2, 256), np.float32)
    importance[0, ::16] = importance[1, 1::16] = 1000
    legacy = struct.pack(f"<ii{len(name)}sii", 1, len(name), name.encode(), 1, importance.size)
    (tmp_path / "any name").write_bytes(legacy + importance.tobytes())
    files = ["-F", f"file=@{ggml.write_floats(tmp_path / 'in.gguf', {name: experts})}"]
    job = server.call(
        "/jobs?wait=60", *files, "-F", f"imatrix=@{tmp_path}/any name", "-F", "scheme=q4_k"
    )
    blocks = ggml.read(server.download(job, tmp_path / "out") / "model.gguf")[name].data
    errors = np.square(gguf.dequantize(blocks, ggml.type_named("q4_k")) - experts)
    for expert in (0, 1):
        assert 2 * errors[expert, :, expert::16].mean() < errors[expert, :, 1 - expert :: 16].mean()


def test_a_type_that_quantd_lacks_is_listed_and_refused_by_name(server, tmp_path, real):
    writer, kind = gguf.GGUFWriter(tmp_path / "in.gguf", "test"), ggml.type_named("iq1_s")
    writer.add_tensor("w.weight", ggml.quantize(real[:4], "iq1_s"), raw_dtype=kind)
    for step in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
    ):
        step()
    checkpoint = server.upload(tmp_path / "in.gguf")
    assert "GGUF type 19" in server.call(f"/checkpoints/{checkpoint}")["quantization"]
    with pytest.raises(RuntimeError, match="already_quantized"):
        server.call("/jobs", "-d", json.dumps({"checkpoint_id": checkpoint, "scheme": "f32"}))

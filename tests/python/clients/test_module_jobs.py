"""From a module or an agent to a gated ONNX result, against the real server."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from stable_baselines3 import DQN
from torch import nn

import quantd


@pytest.fixture
def client(server):
    with quantd.Client(server.url) as connected:
        yield connected


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 32))


def test_one_call_gives_a_smaller_model_whose_error_is_as_reported(client, model, tmp_path):
    result = client.quantize_module(
        model, tmp_path / "small", torch.randn(256, 64), limits={"max_output_error": 0.05}
    )

    assert result.path == tmp_path / "small/model.onnx"
    assert result.path.stat().st_size < 0.4 * quantd.weight_bytes(model)
    assert len(result.verdict["checks"]) == 1
    unseen = torch.randn(200, 64)
    before = model(unseen).detach().numpy()
    (after,) = onnxruntime.InferenceSession(result.path).run(None, {"input": unseen.numpy()})
    error = np.linalg.norm(after - before) / np.linalg.norm(before)
    assert 0 < error < 0.05
    assert result.report["output_quality"]["relative_error"] == pytest.approx(error, rel=0.25)


def test_a_missed_limit_raises_and_saves_nothing(client, model, tmp_path):
    options = {"scheme": "int4", "strict": True, "limits": {"max_output_error": 1e-4}}
    with pytest.raises(quantd.QuantdError, match="max_output_error") as raised:
        client.quantize_module(model, tmp_path / "small", torch.randn(64, 64), **options)
    assert raised.value.code == "limits_missed"
    assert not (tmp_path / "small").exists()


def test_an_agent_is_gated_on_its_decisions(client, tmp_path):
    layers = {"net_arch": [256, 256]}
    agent = DQN("MlpPolicy", "Acrobot-v1", buffer_size=8, policy_kwargs=layers, seed=0)
    seen, unseen = np.random.default_rng(0).standard_normal((2, 256, 6), np.float32)

    result = client.quantize_module(agent, tmp_path, seen, limits={"min_top1_agreement": 0.9})

    judged = {each["name"]: each for each in result.report["output_quality"]["outputs"]}
    assert judged["q_values"]["top1_agreement"] >= 0.9
    session = onnxruntime.InferenceSession(result.path)
    (actions,) = session.run(["action"], {"observation": unseen})
    assert np.mean(actions == agent.predict(unseen, deterministic=True)[0]) >= 0.9


def test_an_onnx_file_brings_its_external_data_and_needs_no_runtime_named(client, model, tmp_path):
    path = quantd.export_onnx(model, tmp_path / "floats", torch.randn(64, 64))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.onnx.data")

    plain = client.quantize(path, tmp_path / "plain")
    measured = client.submit(path, samples=str(path.with_name("samples.npz")))

    assert [file["path"] for file in plain.fields["files"]] == ["model.onnx"]
    assert client.report(measured)["output_quality"]["samples"] == 16

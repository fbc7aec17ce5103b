"""Files written by PyTorch and Stable-Baselines3, against torch.load."""

import argparse
import io
import os
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from stable_baselines3 import PPO, SAC
from torch import nn

import quantd

KEEP = [{"match": "*", "scheme": "keep"}]


def tensors_of(server, path, tmp_path, **options):
    job = server.run(path, rules=KEEP, **options)
    return load_file(server.download(job, tmp_path / "out") / "model.safetensors"), job


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        as_bytes = [
            t.detach().flatten().contiguous().view(torch.uint8) for t in (ours[name], tensor)
        ]
        assert torch.equal(*as_bytes), name


def awkward_state():
    torch.manual_seed(0)
    storage, tied = torch.randn(700, 900), torch.randn(40, 64)
    return {
        "transposed": storage.t(),
        "window": storage[3:200:2, 5::7],
        "channels_last": torch.randn(8, 6, 5, 3).to(memory_format=torch.channels_last),
        "expanded": torch.arange(5).expand(3, 5),
        "embedding": tied,
        "head": tied,
        "parameter": nn.Parameter(torch.randn(3, 17).bfloat16()),
        "mask": torch.rand(4, 9).t() > 0.5,
        "steps": torch.tensor(7),
        "empty": torch.empty(0, 3),
        "größe é": torch.randn(5, 40).double(),
        **{
            str(dtype): torch.ones(2, 3, dtype=dtype)
            for dtype in (torch.half, torch.int8, torch.int16)
        },
    }


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_strides_offsets_and_shared_storage_are_honoured(server, tmp_path, zipped, protocol):
    state = awkward_state() | ({"v3": torch.ones(3, dtype=torch.uint16)} if zipped else {})
    path = tmp_path / "model.pt"
    torch.save(state, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_same(tensors_of(server, path, tmp_path)[0], torch.load(path, weights_only=False))


def test_a_strided_tensor_is_quantized_like_its_copy_and_a_tie_is_stored_once(server, tmp_path):
    state = awkward_state()
    torch.save(state, tmp_path / "views.pt")
    torch.save(
        {name: t.detach().contiguous().clone() for name, t in state.items()}, tmp_path / "copies.pt"
    )
    views, copies = (server.run(tmp_path / name) for name in ("views.pt", "copies.pt"))
    results = [
        server.download(job, tmp_path / job["id"]) / "model.safetensors" for job in (views, copies)
    ]
    assert_same(*(quantd.state_dict(result) for result in results))
    assert views["summary"]["quantized_count"] == copies["summary"]["quantized_count"] - 1
    plain = [server.run(job["output_checkpoint_id"], scheme="f32") for job in (views, copies)]
    assert plain[0]["files"] == plain[1]["files"]


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def trained_model():
    model = nn.Sequential(nn.Linear(17, 64), nn.BatchNorm1d(64), nn.Linear(64, 3))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 17)).sum().backward()
    optimizer.step()
    return model, optimizer


def test_a_training_checkpoint_gives_its_weights_and_runs_no_code(server, tmp_path):
    model, optimizer = trained_model()
    checkpoint = {
        "epoch": np.int64(3),
        "best": np.float32(0.5),
        "history": np.arange(5.0),
        "arguments": argparse.Namespace(rate=1e-3, seed=2**70, tags={"a"}),
        "payload": RunsCode(tmp_path / "ran"),
        "random_state": torch.get_rng_state(),
        "training": {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
    }
    path = tmp_path / "last.ckpt"
    torch.save(checkpoint, path)
    ours, job = tensors_of(server, path, tmp_path)
    assert_same(ours, model.state_dict())
    assert not (tmp_path / "ran").exists()
    messages = " ".join(warning["message"] for warning in job["warnings"])
    assert all(word in messages for word in ("training.model", "mkdir", "Namespace", "numpy"))

    moments = [t for state in optimizer.state.values() for t in state.values()]
    dropped = sum(tensor.nbytes for tensor in [*moments, checkpoint["random_state"]])
    assert job["summary"]["dropped_bytes"] == dropped
    assert job["summary"]["original_bytes"] == path.stat().st_size - dropped
    reasons = [tensor["reason"] for tensor in server.report(job)["tensors"]]
    assert (reasons.count("optimizer_state"), reasons.count("outside_state_dict")) == (
        len(moments),
        1,
    )


def test_a_whole_pickled_module_gives_its_state_dict(server, tmp_path):
    model, _ = trained_model()
    torch.save(model, tmp_path / "module.pth")
    assert_same(tensors_of(server, tmp_path / "module.pth", tmp_path)[0], model.state_dict())


def test_several_state_dicts_need_a_choice(server, tmp_path):
    nested = {"actor": nn.Linear(4, 8).state_dict(), "critic": nn.Linear(4, 1).state_dict()}
    path = tmp_path / "agent.pt"
    torch.save(nested, path)
    with pytest.raises(RuntimeError, match=r"ambiguous_weights.*`actor`, `critic`.*state_key"):
        server.run(path)
    with pytest.raises(RuntimeError, match=r"no weights under `actr`.*`actor`"):
        server.run(path, state_key="actr")
    assert_same(tensors_of(server, path, tmp_path, state_key="critic")[0], nested["critic"])
    flat = {f"{key}.{name}": tensor for key in nested for name, tensor in nested[key].items()}
    assert_same(tensors_of(server, path, tmp_path, state_key=".")[0], flat)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_a_stable_baselines_zip_gives_its_policy(server, tmp_path, algorithm):
    settings = {"n_steps": 64} if algorithm is PPO else {"learning_starts": 60, "buffer_size": 100}
    algorithm("MlpPolicy", "Pendulum-v1", seed=0, **settings).learn(64).save(tmp_path / "agent")
    with zipfile.ZipFile(tmp_path / "agent.zip") as archive:
        policy = archive.read("policy.pth")
        optimizers = sum(info.file_size for info in archive.infolist() if "optim" in info.filename)
    ours, job = tensors_of(server, tmp_path / "agent.zip", tmp_path)
    assert_same(ours, torch.load(io.BytesIO(policy)))
    assert (job["summary"]["original_bytes"], job["summary"]["dropped_bytes"]) == (
        len(policy),
        optimizers,
    )
    assert "pytorch_variables.pth" in job["warnings"][0]["message"]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: {"adjacency": torch.eye(3).to_sparse()}, "`adjacency` is a sparse tensor"),
        (lambda: {"w": torch.empty(2, 2, device="meta")}, "`w` is a meta tensor"),
        (
            lambda: {"w": torch.quantize_per_tensor(torch.eye(3), 0.1, 0, torch.qint8)},
            "already_quantized",
        ),
        (lambda: {"w": torch.eye(3, dtype=torch.complex128)}, "ComplexDouble"),
        (lambda: {"w": torch.zeros(1).expand(2**20, 2**20)}, "limit_exceeded"),
        (lambda: {"epoch": 3}, "no tensors"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(server, tmp_path, make, words):
    torch.save(make(), tmp_path / "model.pt")
    with pytest.raises(RuntimeError, match=words):
        server.run(tmp_path / "model.pt")


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_a_truncated_file_is_refused(server, tmp_path, zipped):
    path = tmp_path / "model.pt"
    torch.save(awkward_state(), path, _use_new_zipfile_serialization=zipped)
    os.truncate(path, path.stat().st_size - 1000)
    with pytest.raises(RuntimeError, match="truncated_file"):
        server.run(path)

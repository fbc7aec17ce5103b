"""`export_onnx` on modules and agents, with ONNX Runtime as the judge of what it wrote."""

from typing import NamedTuple

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

import quantd

VECTOR = spaces.Box(-3, 3, (5,))
PICTURE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
LEVERS = spaces.Box(np.float32([-0.001, 2]), np.float32([0.001, 7]))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def outputs(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    arrays = session.run(None, {name: np.asarray(rows) for name, rows in inputs.items()})
    return dict(zip([each.name for each in session.get_outputs()], arrays, strict=True))


def samples(path):
    return dict(np.load(path.with_name("samples.npz")))


def close(ours, theirs):
    theirs = theirs.detach() if isinstance(theirs, torch.Tensor) else theirs
    np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=1e-4)


def test_a_module_in_training_is_exported_for_inference_and_stays_as_it_was(tmp_path):
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.ReLU(inplace=True))
    model.double()[0].eval()
    batches = list(torch.randn(10, 6, dtype=torch.float64).split(4))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    random_state = torch.get_rng_state()

    path = quantd.export_onnx(model, tmp_path / "out", iter(batches))

    assert [layer.training for layer in model.modules()] == [True, False, True, True, True]
    assert all(weight.requires_grad for weight in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert sorted(file.name for file in path.parent.iterdir()) == ["model.onnx", "samples.npz"]
    close(samples(path)["input"], torch.cat(batches))
    rows = torch.randn(7, 6)
    close(outputs(path, input=rows)["output"], model.eval()(rows.double()))


class Step(NamedTuple):
    value: torch.Tensor
    file: torch.Tensor


class Stepper(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(20, 4)

    def forward(self, ids, file, unused, scale=1.0):
        value = self.tokens(ids).mean(1) * scale
        return {"step": Step(value, file + value), "file": file * 2, "nothing": None}


@pytest.mark.parametrize("by_keyword", [False, True])
def test_inputs_and_outputs_take_the_names_that_the_module_gives_them(tmp_path, by_keyword):
    model = Stepper()
    batch = {"ids": np.arange(30).reshape(5, 6) % 20, "file": torch.randn(5, 4)}
    batch |= {"unused": torch.ones(5), "scale": 3.0}
    inputs = batch if by_keyword else tuple(batch.values())

    path = quantd.export_onnx(model, tmp_path, inputs, dynamic_axes={"ids": {1: "tokens"}})

    ids = torch.randint(20, (3, 11))
    state = torch.randn(3, 4)
    unused = {"unused": torch.ones(3)} if "unused" in samples(path) else {}
    found = outputs(path, ids=ids, file=state, **unused)
    assert list(found) == ["step_0", "step_1", "file_"]
    close(found["step_1"], model(ids, state, None, 3.0)["step"].file)


def test_run_chooses_the_inputs_and_outputs(tmp_path):
    model = nn.LSTM(3, 4, batch_first=True)
    labelled = torch.utils.data.TensorDataset(torch.randn(9, 5, 3), torch.arange(9))
    loader = torch.utils.data.DataLoader(labelled, batch_size=4)

    path = quantd.export_onnx(model, tmp_path, loader, run=lambda lstm, pair: lstm(pair[0])[0])

    rows = torch.randn(6, 5, 3)
    inputs = {name: array[:6] for name, array in samples(path).items()} | {"input_0": rows}
    close(outputs(path, **inputs)["output"], model(rows)[0])


@pytest.mark.parametrize("wrap", [torch.jit.script, torch.compile])
def test_a_scripted_or_compiled_module_is_exported(tmp_path, wrap):
    model = nn.Linear(4, 2)
    path = quantd.export_onnx(wrap(model), tmp_path, torch.randn(5, 4))
    rows = torch.randn(7, 4)
    close(outputs(path, input=rows)["output"], model(rows))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, rows):
        return self.function(rows)


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: rows * 2 if rows.mean() > 5 else -rows,
        lambda rows: rows + rows.tolist()[-1][0],
        lambda rows: torch.stack([row * len(rows.tolist()) for row in rows]),
        lambda rows: rows + torch.randn_like(rows),
    ],
    ids=["branch", "constant", "batch size", "noise"],
)
def test_an_export_that_computes_something_else_is_refused(tmp_path, function):
    with pytest.raises(ValueError, match="no faithful ONNX export"):
        quantd.export_onnx(Calls(function), tmp_path, torch.arange(24.0).reshape(8, 3))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("inputs", "settings", "message"),
    [
        ([], {}, "no tensors"),
        (torch.ones(0, 4), {}, "a row for each sample"),
        ((torch.ones(3, 4), torch.ones(2, 4)), {}, "a row for each sample"),
        ([torch.ones(3, 4), torch.ones(3, 5)], {}, "pad them"),
        (torch.ones(3, 4), {"dynamic_axes": {"x": {1: "n"}}}, r"the inputs are \['input'\]"),
        (torch.ones(3, 4), {"dynamic_axes": {"input": [1]}}, "a name for any axis"),
        (torch.ones(3, 4), {"vec_normalize": object()}, "needs a Stable-Baselines3 agent"),
    ],
)
def test_bad_arguments_are_named(tmp_path, inputs, settings, message):
    with pytest.raises(ValueError, match=message):
        quantd.export_onnx(nn.Linear(4, 2), tmp_path, inputs, **settings)


class Noise(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space = observation_space
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def drawn(space, count):
    space.seed(count)
    rows = [space.sample() for _ in range(count)]
    if isinstance(space, spaces.Dict):
        return {key: np.stack([row[key] for row in rows]) for key in space}
    return np.stack(rows)


def as_inputs(observations):
    return observations if isinstance(observations, dict) else {"observation": observations}


MIXED = spaces.Dict({"view": PICTURE, "speed": VECTOR, "gear": spaces.Discrete(3)})
SQUASHED = {"use_sde": True, "policy_kwargs": {"squash_output": True}}
SMALL_BUFFER = {"buffer_size": 8}
AGENTS = {
    "q-values": (DQN, "MlpPolicy", VECTOR, spaces.Discrete(4), SMALL_BUFFER, ["q_values"]),
    "pictures": (PPO, "CnnPolicy", PICTURE, spaces.Discrete(4), {}, ["logits"]),
    "dict": (A2C, "MultiInputPolicy", MIXED, spaces.MultiBinary(3), {}, ["logits"]),
    "choices": (
        A2C,
        "MlpPolicy",
        spaces.MultiDiscrete([3, 4]),
        spaces.MultiDiscrete([2, 5]),
        {},
        ["logits_0", "logits_1"],
    ),
    "clipped": (PPO, "MlpPolicy", VECTOR, LEVERS, {}, []),
    "squashed": (PPO, "MlpPolicy", VECTOR, LEVERS, SQUASHED, []),
    "sac": (SAC, "MlpPolicy", VECTOR, LEVERS, SMALL_BUFFER, []),
    "td3": (TD3, "MlpPolicy", VECTOR, LEVERS, SMALL_BUFFER, []),
}


@pytest.mark.parametrize("case", AGENTS)
def test_an_agent_acts_as_predict_does(tmp_path, case):
    algorithm, policy, observed, actions, settings, scores = AGENTS[case]
    agent = algorithm(policy, Noise(observed, actions), seed=0, device="cpu", **settings)

    path = quantd.export_onnx(agent, tmp_path, drawn(observed, 6))

    unseen = drawn(observed, 40)
    found = outputs(path, **as_inputs(unseen))
    assert list(found) == ["action", *scores]
    close(found["action"], agent.predict(unseen, deterministic=True)[0])
    if scores:
        decisions = np.stack([found[name].argmax(-1) for name in scores], -1)
        close(decisions.reshape(found["action"].shape), found["action"])


@pytest.mark.parametrize(
    ("policy", "observed", "keys"),
    [("MlpPolicy", VECTOR, None), ("MultiInputPolicy", MIXED, ["speed"])],
)
def test_a_trained_agent_takes_its_normalization_along(tmp_path, policy, observed, keys):
    games = DummyVecEnv([lambda: Noise(observed, spaces.Box(-1, 1, (2,)))])
    games = VecNormalize(games, clip_obs=1.2, norm_obs_keys=keys)
    agent = A2C(policy, games, use_sde=True, seed=0, device="cpu").learn(10)
    with pytest.raises(ValueError, match="pass vec_normalize="):
        quantd.export_onnx(agent, tmp_path, drawn(observed, 6))

    path = quantd.export_onnx(agent, tmp_path, drawn(observed, 6), vec_normalize=games)

    assert agent.policy.training
    unseen = drawn(observed, 40)
    expected = agent.predict(games.normalize_obs(unseen), deterministic=True)[0]
    close(outputs(path, **as_inputs(unseen))["action"], expected)


class Contrary(ActorCriticPolicy):
    def _predict(self, observation, deterministic=False):
        return 1 - super()._predict(observation, deterministic)


def test_a_policy_that_decides_in_its_own_way_is_refused(tmp_path):
    agent = PPO(Contrary, Noise(VECTOR, spaces.Discrete(2)), device="cpu")
    with pytest.raises(ValueError, match="action differs from the model's in 6 of 6"):
        quantd.export_onnx(agent, tmp_path, drawn(VECTOR, 6))


@pytest.mark.parametrize(
    ("observations", "message"),
    [(np.ones(5), r"a row of shape \[5\]"), ({"speed": np.ones((2, 5))}, "the policy observes")],
)
def test_observations_of_another_space_are_named(tmp_path, observations, message):
    agent = PPO("MlpPolicy", Noise(VECTOR, LEVERS), device="cpu")
    with pytest.raises(ValueError, match=message):
        quantd.export_onnx(agent.policy, tmp_path, observations)

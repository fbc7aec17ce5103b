"""Two agents that Stable-Baselines3 trains in under a minute, exported by the Python package."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env

import quantd
from benches.onnx.exporting import save_inputs
from benches.onnx.scores import ENVIRONMENTS, play

ROWS = 2048


def save(agent: Any, task: str, folder: Path) -> None:
    """The samples and the unseen inputs are of different episodes, and none that is scored."""
    draws = np.random.default_rng(0)
    halves = []
    for seeds in (range(10_000, 10_064), range(20_000, 20_064)):
        _, seen = play(task, lambda rows: agent.predict(rows, deterministic=True)[0], seeds)
        halves.append(draws.permutation(seen)[:ROWS])
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(quantd.export_onnx(agent, scratch, halves[0]), folder)
    save_inputs(folder, {"observation": np.concatenate(halves)}, ROWS)


def dqn(folder: Path) -> None:
    agent = DQN(
        "MlpPolicy",
        make_vec_env(ENVIRONMENTS["dqn"], 8, seed=0),
        learning_rate=6e-4,
        batch_size=128,
        n_steps=5,
        train_freq=1,
        target_update_interval=1000,
        exploration_fraction=0.3,
        policy_kwargs={"net_arch": [256, 256]},
        seed=0,
        device="cpu",
    )
    save(agent.learn(56_000), ENVIRONMENTS["dqn"], folder)


def ppo(folder: Path) -> None:
    agent = PPO(
        "MlpPolicy",
        make_vec_env(ENVIRONMENTS["ppo"], 16, seed=0),
        learning_rate=2e-3,
        n_steps=256,
        batch_size=256,
        gamma=0.9,
        use_sde=True,
        sde_sample_freq=4,
        seed=0,
        device="cpu",
    )
    save(agent.learn(120_000), ENVIRONMENTS["ppo"], folder)

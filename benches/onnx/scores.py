"""How well each trained model does its task. A score is the mean of its trials."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

ENVIRONMENTS = {"dqn": "Acrobot-v1", "ppo": "Pendulum-v1"}
CONTEXT = 64
HORIZON = 8
CHANNELS = 4

Trials = NDArray[np.float64]


def play(task: str, act: Callable[[Any], Any], seeds: range) -> tuple[Trials, NDArray[np.float32]]:
    """Plays an episode for each seed, side by side. Returns their returns and observations."""
    games = [gymnasium.make(task, disable_env_checker=True) for _ in seeds]
    running = {at: games[at].reset(seed=seed)[0] for at, seed in enumerate(seeds)}
    returns = np.zeros(len(seeds))
    seen = []
    while running:
        seen.append(np.stack(list(running.values())))
        for at, action in zip(list(running), act(seen[-1]), strict=True):
            running[at], reward, has_ended, is_cut_off, _ = games[at].step(action)
            returns[at] += float(reward)
            if has_ended or is_cut_off:
                del running[at]
    return returns, np.concatenate(seen)


def episode_returns(task: str, episodes: int, session: Any) -> Trials:
    def act(observations: Any) -> Any:
        return session.run(["action"], {"observation": observations})[0]

    return play(task, act, range(episodes))[0]


def series(count: int, seed: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Returns histories and their futures: two seasons of random periods, a drift and noise."""
    draws = np.random.default_rng(seed)
    times = np.arange(CONTEXT + HORIZON)[None, :, None]
    values = np.zeros((count, CONTEXT + HORIZON, CHANNELS))
    for periods in ((8, 14), (20, 40)):
        period = draws.uniform(*periods, (count, 1, 1))
        phase = draws.uniform(0, 2 * np.pi, (count, 1, CHANNELS))
        values += draws.uniform(0.3, 1, phase.shape) * np.sin(2 * np.pi * times / period + phase)
    values += draws.normal(0, 0.04, values.shape).cumsum(1) + draws.normal(0, 0.1, values.shape)
    return values[:, :CONTEXT].astype(np.float32), values[:, CONTEXT:].astype(np.float32)


def skills(session: Any) -> Trials:
    """Their mean is one minus the squared error over that of repeating the last value."""
    histories, futures = series(1024, seed=2)
    forecasts = np.concatenate([session.run(None, {"history": row[None]})[0] for row in histories])
    errors = np.square(forecasts - futures, dtype=np.float64).mean((1, 2))
    return np.asarray(1 - errors / np.square(histories[:, -1:] - futures).mean())


TRIALS: dict[str, Callable[[Any], Trials]] = {
    "dqn": partial(episode_returns, ENVIRONMENTS["dqn"], 1000),
    "ppo": partial(episode_returns, ENVIRONMENTS["ppo"], 400),
    "mamba2": skills,
    "forecaster": skills,
}

"""Stable-Baselines3's policies, from the result of a job on an agent's zip."""

from pathlib import Path
from typing import TYPE_CHECKING

from quantd.files import Location
from quantd.modules import load_into

if TYPE_CHECKING:
    from stable_baselines3.common.policies import BasePolicy

# Only training reads these, and their pickles often fail in another version of Python.
SCHEDULES = ["lr_schedule", "learning_rate", "clip_range", "clip_range_vf", "exploration_schedule"]


def load_policy(result: Location, device: str = "cpu") -> "BasePolicy":
    """A policy that is ready for `predict`, from a result's folder.

    As in Stable-Baselines3's own `load`, this unpickles the agent's settings, which can run code.
    Use it only on agents that you trust.
    """
    from stable_baselines3.common.save_util import json_to_data

    data = json_to_data(Path(result, "data").read_text(), dict.fromkeys(SCHEDULES))
    settings = data["policy_kwargs"] | ({"use_sde": True} if data.get("use_sde") else {})
    spaces = data["observation_space"], data["action_space"]
    policy: BasePolicy = data["policy_class"](*spaces, lambda _: 0.0, **settings)
    policy.set_training_mode(False)
    return load_into(policy.to(device), result)

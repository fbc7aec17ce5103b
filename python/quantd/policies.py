"""Stable-Baselines3's policies, from the result of a job on an agent's zip."""

import base64
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantd.agent_settings import POLICY_CLASSES, allowed_class, entries, setting, space
from quantd.modules import load_into
from quantd.paths import Location
from quantd.pickles import describe

if TYPE_CHECKING:
    from gymnasium import Space
    from stable_baselines3.common.policies import BasePolicy

# These have no effect on a policy's actions.
UNUSED_SETTINGS = ("device", "optimizer_class", "optimizer_kwargs")


def load_policy(
    result: Location,
    device: str = "cpu",
    *,
    policy_class: "type[BasePolicy] | None" = None,
    policy_kwargs: Mapping[str, Any] | None = None,
    observation_space: "Space[Any] | None" = None,
    action_space: "Space[Any] | None" = None,
) -> "BasePolicy":
    """Loads a policy that is ready for `predict` from a result's folder, running none of its code.

    An agent that has classes or functions of its own needs them as keyword arguments. Each replaces
    the stored setting, and `policy_kwargs` replaces only the entries that it has.
    """
    data = json.loads(Path(result, "data").read_bytes())
    if policy_class is None:
        with refusing("policy_class=..."):
            policy_class = allowed_class(stored(data, "policy_class"), POLICY_CLASSES)
    if observation_space is None:
        with refusing("observation_space=..."):
            observation_space = space(stored(data, "observation_space"))
    if action_space is None:
        with refusing("action_space=..."):
            action_space = space(stored(data, "action_space"))
    settings = settings_of(data, policy_kwargs or {})
    policy: BasePolicy = policy_class(observation_space, action_space, lambda _: 0.0, **settings)
    policy.set_training_mode(False)
    return load_into(policy.to(device), result)


def stored(data: Mapping[str, Any], key: str) -> Any:
    value = data[key]
    is_pickled = isinstance(value, dict) and ":serialized:" in value
    return describe(base64.b64decode(value[":serialized:"])) if is_pickled else value


def settings_of(data: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {"use_sde": True} if data.get("use_sde") else {}
    try:
        described = entries(stored(data, "policy_kwargs"))
    except ValueError as error:
        raise ValueError(f"the agent's policy_kwargs are {error} instead of a dict") from error
    for key, value in described.items():
        if key not in given and key not in UNUSED_SETTINGS:
            with refusing(f"policy_kwargs={{{key!r}: ...}}"):
                settings[key] = setting(value)
    # Before version 1.8, the layers of the actor and the critic were a dict inside a list.
    layers = settings.get("net_arch")
    if isinstance(layers, list) and layers and isinstance(layers[0], dict):
        settings["net_arch"] = layers[0]
    return settings | dict(given)


@contextmanager
def refusing(argument: str) -> Iterator[None]:
    """Turns a refusal into a message that says which argument takes the setting's place."""
    advice = f"load_policy runs no code from a file, so pass it as load_policy(result, {argument})"
    try:
        yield
    except ValueError as error:
        raise ValueError(f"the agent's settings hold {error}; {advice}") from error
    except (KeyError, IndexError, TypeError) as error:
        raise ValueError(f"a setting of the agent is malformed ({error!r}); {advice}") from error

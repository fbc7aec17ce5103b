"""Rebuilds a Stable-Baselines3 agent's settings from described pickles, by an allow-list.

Each function raises a `ValueError` whose message is the thing that it refuses.
"""

import re
from collections.abc import Collection
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.nn.modules import activation

from quantd.pickles import Record, name_of

POLICY_CLASSES = {
    f"{package}.policies.{name}"
    for package, names in {
        "stable_baselines3.common": "ActorCriticPolicy ActorCriticCnnPolicy "
        "MultiInputActorCriticPolicy",
        "stable_baselines3.dqn": "DQNPolicy CnnPolicy MultiInputPolicy",
        "stable_baselines3.sac": "SACPolicy CnnPolicy MultiInputPolicy",
        "stable_baselines3.td3": "TD3Policy CnnPolicy MultiInputPolicy",
        "sb3_contrib.common.maskable": "MaskableActorCriticPolicy MaskableActorCriticCnnPolicy "
        "MaskableMultiInputActorCriticPolicy",
        "sb3_contrib.common.recurrent": "RecurrentActorCriticPolicy RecurrentActorCriticCnnPolicy "
        "RecurrentMultiInputActorCriticPolicy",
        "sb3_contrib.crossq": "CrossQPolicy",
        "sb3_contrib.qrdqn": "QRDQNPolicy CnnPolicy MultiInputPolicy",
        "sb3_contrib.tqc": "TQCPolicy CnnPolicy MultiInputPolicy",
    }.items()
    for name in names.split()
}
LAYER_CLASSES = {
    "torch.nn.modules.linear.Identity",
    *(f"torch.nn.modules.activation.{name}" for name in activation.__all__),
    *(
        f"stable_baselines3.common.torch_layers.{name}"
        for name in ("CombinedExtractor", "FlattenExtractor", "NatureCNN")
    ),
}
SPACE = re.compile(r"gym(?:nasium)?\.spaces\.\w+\.(\w+)")
ARRAY = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(_frombuffer|_reconstruct|scalar)")


def allowed_class(described: Any, allowed: Collection[str]) -> Any:
    if not isinstance(described, type) or name_of(described) not in allowed:
        raise ValueError(name_of(described))
    module, _, name = name_of(described).rpartition(".")
    return getattr(import_module(module), name)


def entries(described: Any) -> dict[Any, Any]:
    if isinstance(described, dict):
        return described
    if isinstance(described, Record) and described.origin == "collections.OrderedDict":
        return described.entries
    raise ValueError(name_of(described))


def setting(described: Any) -> Any:
    """Rebuilds plain data, numpy's numbers and the classes of known layers."""
    if isinstance(described, type):
        return allowed_class(described, LAYER_CLASSES)
    if isinstance(described, Record) and (match := ARRAY.fullmatch(described.origin)):
        return array(match[1], described)[()]
    if isinstance(described, Record | dict):
        return {setting(key): setting(value) for key, value in entries(described).items()}
    if isinstance(described, list | tuple | set | frozenset):
        return type(described)(map(setting, described))
    return described


def number_type(described: Any) -> np.dtype[Any]:
    """Allows only numeric dtypes, since an array of objects would be read as pointers."""
    if not isinstance(described, Record) or described.origin != "numpy.dtype":
        raise ValueError(name_of(described))
    code = f"{described.state[1]}{described.arguments[0]}"
    if not re.fullmatch(r"[<>|=][biuf]\d+", code):
        raise ValueError(f"an array of type {code}")
    return np.dtype(code)


def array(constructor: str, described: Record) -> NDArray[Any]:
    """numpy pickles a scalar, a contiguous array and any other array in three ways."""
    axes = []
    if constructor == "scalar":
        kind, content = described.arguments
        shape, order = (), "C"
    elif constructor == "_frombuffer":
        content, kind, shape, order, *axes = described.arguments
    else:
        _, shape, kind, is_fortran, content = described.state
        order = "F" if is_fortran else "C"
    values = np.frombuffer(content, number_type(kind))
    if order == "K":
        return values.reshape(shape).transpose(*axes).copy()
    return values.reshape(shape, order="F" if order == "F" else "C").copy()


def space(described: Any) -> Any:
    """The space is built anew from its bounds, so its pickled random generator is never read."""
    from gymnasium import spaces

    match = SPACE.fullmatch(described.origin) if isinstance(described, Record) else None
    if not match:
        raise ValueError(name_of(described))
    state = entries(described.state)
    if match[1] == "Dict":
        # A list keeps the order of the keys, which is the order of the policy's features.
        return spaces.Dict([(key, space(each)) for key, each in entries(state["spaces"]).items()])
    if match[1] == "MultiBinary":
        return spaces.MultiBinary(setting(state["n"]))
    if match[1] not in ("Box", "Discrete", "MultiDiscrete"):
        raise ValueError(name_of(described))
    kind = number_type(state["dtype"]).type
    if match[1] == "Box":
        low, high = (np.asarray(setting(state[bound])) for bound in ("low", "high"))
        return spaces.Box(low, high, dtype=kind)
    # Older releases of gym have no `start`.
    start = {"start": setting(state["start"])} if "start" in state else {}
    if match[1] == "Discrete":
        return spaces.Discrete(setting(state["n"]), **start)
    return spaces.MultiDiscrete(setting(state["nvec"]), dtype=kind, **start)

"""Writes four F32 checkpoints with random weights, shaped like DQN, PPO, Mamba-2 and TFT models.

Usage: python make_checkpoints.py DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

Shapes = dict[str, tuple[int, ...]]

FEATURES = 225
ACTIONS = 3


def linear(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def mlp(name: str, widths: list[int]) -> Shapes:
    shapes: Shapes = {}
    for index in range(len(widths) - 1):
        shapes |= linear(f"{name}.{index}", widths[index], widths[index + 1])
    return shapes


def dqn() -> Shapes:
    widths = [FEATURES, 2048, 2048, 1537, ACTIONS]
    return mlp("q_network", widths) | mlp("target_network", widths)


def ppo() -> Shapes:
    hidden = [FEATURES, 2048, 2048, 2048, 1025]
    return mlp("actor", [*hidden, ACTIONS]) | mlp("critic", [*hidden, 1]) | {"log_std": (ACTIONS,)}


def mamba2() -> Shapes:
    width, inner, state, heads = 768, 1536, 128, 24
    shapes = linear("input", FEATURES, width) | linear("forecast", width, 1)
    for layer in range(8):
        mixer = f"layers.{layer}.mixer"
        shapes |= {
            f"layers.{layer}.norm.weight": (width,),
            f"{mixer}.in_proj.weight": (2 * inner + 2 * state + heads, width),
            f"{mixer}.conv1d.weight": (inner + 2 * state, 1, 4),
            f"{mixer}.conv1d.bias": (inner + 2 * state,),
            f"{mixer}.out_proj.weight": (width, inner),
        }
        shapes |= {f"{mixer}.{name}": (heads,) for name in ("A_log", "D", "dt_bias")}
    return shapes


def tft() -> Shapes:
    width = 192
    shapes = linear("selection", FEATURES * width, FEATURES) | linear("quantiles", width, 3)
    shapes |= linear("attention.qkv", width, 3 * width) | linear("attention.out", width, width)
    for feature in range(FEATURES):
        shapes |= linear(f"features.{feature}.input", 1, width)
        shapes |= mlp(f"features.{feature}.gated", [width, width, 2 * width])
        shapes[f"features.{feature}.norm.weight"] = (width,)
    for lstm in ("encoder", "decoder"):
        for source in ("ih", "hh"):
            shapes[f"{lstm}.weight_{source}_l0"] = (4 * width, width)
            shapes[f"{lstm}.bias_{source}_l0"] = (4 * width,)
    return shapes


def main(directory: Path) -> None:
    random = np.random.default_rng(0)
    for name, shapes in {"DQN": dqn(), "PPO": ppo(), "MAMBA-2": mamba2(), "TFT": tft()}.items():
        tensors = {
            key: random.standard_normal(shape, dtype=np.float32) * shape[-1] ** -0.5
            for key, shape in shapes.items()
        }
        save_file(tensors, directory / f"{name}.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

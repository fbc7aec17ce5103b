"""Exports a PyTorch module or a Stable-Baselines3 agent to ONNX, with its samples."""

import shutil
import sys
import warnings
import zipfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from quantd.downloads import require_empty_folder, staging_folder
from quantd.export_check import Axes, Tensors, check_export
from quantd.isolation import RandomState, copy_for_inference, forbidding_calls
from quantd.paths import Location
from quantd.signature import Flat, Run, joined, map_tensors

MODEL_FILE = "model.onnx"
SAMPLES_FILE = "samples.npz"
# The tracer takes what `torch.export` cannot, such as TorchScript modules.
EXPORTERS = {"torch.export": True, "the TorchScript tracer": False}
OPSET = 18


def export_onnx(
    model: Any,
    folder: Location,
    inputs: Any,
    *,
    run: Run | None = None,
    dynamic_axes: Axes | None = None,
    vec_normalize: Any = None,
) -> Path:
    """Writes `model.onnx` and `samples.npz` in a new or empty folder, and returns the model's path.

    `inputs` is a batch with a sample to a row, or an iterable of such batches. A batch and `run`
    are as in `measure_drift`, and an agent's batch holds its observations. The graph takes any
    number of rows. `dynamic_axes` frees other axes too, as in `{"input_ids": {1: "tokens"}}`.
    An agent's `vec_normalize` becomes part of the graph, which then takes raw observations.

    This raises unless ONNX Runtime gives the model's outputs. The model stays as it was.
    """
    root = require_empty_folder(folder)
    module = model.policy if is_agent(model) and not isinstance(model, nn.Module) else model
    if not isinstance(module, nn.Module):
        raise TypeError(f"a {type(model).__name__} is neither a module nor an agent")
    batch, rows = joined(inputs)
    batch = map_tensors(batch, lambda keys, _: rows[keys])
    with ExitStack() as stack:
        stack.callback(RandomState(module).restore)
        stack.enter_context(torch.no_grad())
        if is_agent(model) and run is None:
            flat, expected = flat_agent(model, copy_for_inference(module), batch, vec_normalize)
        elif vec_normalize is None:
            flat, expected = flat_module(copy_for_inference(module), batch, run)
        else:
            raise ValueError("vec_normalize needs a Stable-Baselines3 agent, and no `run`")
        samples = dict(zip(flat.names, rows.values(), strict=True))
        stack.enter_context(forbidding_calls(module))
        staging = stack.enter_context(staging_folder(root))
        used = write_graph(flat, staging, samples, checked(dynamic_axes or {}, samples), expected)
        write_samples(staging / SAMPLES_FILE, {name: samples[name] for name in used})
    return root / MODEL_FILE


def is_agent(model: object) -> bool:
    """Whoever has an agent has imported Stable-Baselines3, and nobody else needs it installed."""
    if "stable_baselines3" not in sys.modules:
        return False
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.policies import BasePolicy

    return isinstance(model, BaseAlgorithm | BasePolicy)


def flat_module(
    module: nn.Module, batch: Any, run: Run | None
) -> tuple[Flat, Callable[[Tensors], Tensors]]:
    flat = Flat(module, batch, run).eval()
    return flat, lambda tensors: flat.named_outputs(*tensors.values())


def flat_agent(
    agent: Any, policy: nn.Module, batch: Any, vec_normalize: Any
) -> tuple[Flat, Callable[[Tensors], Tensors]]:
    from quantd.actors import Actor, named, require_raw_or_normalized

    require_raw_or_normalized(agent, vec_normalize)
    if not all(isinstance(rows, Tensor) for rows in named(batch).values()):
        raise TypeError("an agent's batch is an array of observations, or a dict of such arrays")
    actor = Actor(policy, named(batch), vec_normalize)
    flat = Flat(actor, named(batch), None).eval()

    def expected(tensors: Tensors) -> Tensors:
        outputs = flat.named_outputs(*tensors.values())
        # The action is the first output, whatever name the observation's keys have left for it.
        return outputs | {next(iter(outputs)): actor.predicted(tensors)}

    return flat, expected


def checked(axes: Axes, samples: Tensors) -> Axes:
    for name, labels in axes.items():
        if name not in samples:
            raise ValueError(f"dynamic_axes names {name}, but the inputs are {list(samples)}")
        if not isinstance(labels, Mapping) or not set(labels) <= set(range(1, samples[name].ndim)):
            raise ValueError(
                f"dynamic_axes has {labels} for {name}, of shape {list(samples[name].shape)}; "
                "it takes a name for any axis after the first, as in {1: 'tokens'}"
            )
    return axes


def write_graph(
    flat: Flat, folder: Path, samples: Tensors, axes: Axes, expected: Callable[[Tensors], Tensors]
) -> list[str]:
    """Keeps the first export that passes its check, and returns the inputs that it takes."""
    # `torch.export` would take a batch of one row for a constant size.
    example = {name: rows[[0, -1]] for name, rows in samples.items()}
    outputs = list(expected({name: rows.clone() for name, rows in example.items()}))
    free = {name: {0: "batch", **axes.get(name, {})} for name in samples}
    failures = {}
    for exporter, dynamo in EXPORTERS.items():
        try:
            run_exporter(flat, folder / MODEL_FILE, example, free, outputs, dynamo)
            return check_export(folder / MODEL_FILE, samples, axes, expected)
        except ImportError:
            raise
        except Exception as error:
            failures[exporter] = error
            shutil.rmtree(folder)
            folder.mkdir()
    reasons = "; ".join(f"with {name}, {first_line(error)}" for name, error in failures.items())
    causes = ExceptionGroup("the exporters' errors", list(failures.values()))
    raise ValueError(f"the model has no faithful ONNX export: {reasons}") from causes


def run_exporter(
    flat: Flat, path: Path, example: Tensors, free: Axes, outputs: list[str], dynamo: bool
) -> None:
    settings: dict[str, Any] = (
        {"dynamic_shapes": (tuple(free.values()),), "external_data": False}
        if dynamo
        else {"dynamic_axes": free}
    )
    # The exporters warn of what may have gone wrong, and the check finds out whether it did.
    with warnings.catch_warnings(action="ignore"):
        arguments = tuple(rows.clone() for rows in example.values())
        # The exporter's own trace cannot enter a TorchScript module.
        is_scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in flat.modules())
        trace: Any = torch.jit.trace
        torch.onnx.export(
            trace(flat, arguments, check_trace=False) if is_scripted and not dynamo else flat,
            arguments,
            str(path),
            input_names=list(example),
            output_names=outputs,
            opset_version=OPSET,
            dynamo=dynamo,
            verbose=False,
            **settings,
        )


def first_line(error: BaseException) -> str:
    """torch wraps the cause in a page of general advice."""
    return (str(error.__cause__ or error).strip() or repr(error)).splitlines()[0]


def write_samples(path: Path, samples: Tensors) -> None:
    """`np.savez` would take an input named `file` for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, rows in samples.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, rows.contiguous().numpy())

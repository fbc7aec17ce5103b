"""Runs quantd's results in PyTorch, and submits jobs to a quantd server."""

from importlib import import_module
from typing import TYPE_CHECKING

from quantd.answers import Batch, Job, QuantdError, Result
from quantd.client import Client

# These need torch, which the client does not, so each is imported on first use.
_LAZY_MODULES = {
    "Drift": "drift",
    "export_onnx": "exports",
    "load_into": "modules",
    "load_policy": "policies",
    "measure_drift": "drift",
    "state_dict": "files",
    "weight_bytes": "modules",
}

if TYPE_CHECKING:
    from quantd.drift import Drift, measure_drift
    from quantd.exports import export_onnx
    from quantd.files import state_dict
    from quantd.modules import load_into, weight_bytes
    from quantd.policies import load_policy
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module 'quantd' has no attribute {name!r}")
        return getattr(import_module(f"quantd.{_LAZY_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY_MODULES})


__all__ = [
    "Batch",
    "Client",
    "Drift",
    "Job",
    "QuantdError",
    "Result",
    "export_onnx",
    "load_into",
    "load_policy",
    "measure_drift",
    "state_dict",
    "weight_bytes",
]

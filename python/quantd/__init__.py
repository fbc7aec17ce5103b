"""Runs quantd's results in PyTorch, and submits jobs to a quantd server."""

from quantd.client import Client, Job, QuantdError
from quantd.drift import Drift, measure_drift
from quantd.files import state_dict
from quantd.modules import load_into, weight_bytes
from quantd.policies import load_policy

__all__ = [
    "Client",
    "Drift",
    "Job",
    "QuantdError",
    "load_into",
    "load_policy",
    "measure_drift",
    "state_dict",
    "weight_bytes",
]

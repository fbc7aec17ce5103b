"""Runs the scripts that need vLLM, with the interpreter that QUANTD_TEST_VLLM_PYTHON names."""

import json
import os
import subprocess
from pathlib import Path


def run_in_vllm(script, *arguments):
    """Returns the script's lines of JSON."""
    command = [os.environ["QUANTD_TEST_VLLM_PYTHON"], Path(__file__).with_name(script), *arguments]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout
    return [json.loads(line) for line in lines.splitlines()]

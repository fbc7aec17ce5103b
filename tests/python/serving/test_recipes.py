"""The README's commands for vLLM, up to an answer from its server."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from support.harness import BINARY, GRANITE, ROOT

QUESTION = {"role": "user", "content": "What is the capital of France?"}
START_SECONDS = 900
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def recipe():
    readme = (ROOT / "README.md").read_text()
    commands = re.search(r"\*\*For vLLM\.\*\*.*?```sh\n(.*?)```", readme, re.DOTALL)[1]
    return [shlex.split(line) for line in commands.splitlines()]


def environment():
    programs = [Path(BINARY).parent, Path(os.environ["QUANTD_TEST_VLLM_PYTHON"]).parent]
    return os.environ | {
        "PATH": os.pathsep.join([*map(str, programs), os.environ["PATH"]]),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
    }


@contextmanager
def serving(command, folder, port):
    """Adds only where the server listens, and a share of the card that leaves room for others."""
    flags = ["--host", "127.0.0.1", "--port", str(port), "--gpu-memory-utilization", "0.1"]
    flags += ["--kv-cache-memory-bytes", str(8 << 30)]
    server = subprocess.Popen(
        [*command, *flags], cwd=folder, env=environment(), start_new_session=True
    )
    try:
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def answer(server, port):
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps({"messages": [QUESTION], "temperature": 0, "max_tokens": 64}).encode(),
        {"Content-Type": "application/json"},
    )
    for _ in range(START_SECONDS):
        assert server.poll() is None, "the server stopped"
        with suppress(OSError), LOOPBACK.open(request) as reply:
            return json.load(reply)["choices"][0]
        time.sleep(1)
    raise TimeoutError("the server never answered")


def assert_answers(quantize, serve, folder):
    subprocess.run(quantize, cwd=folder, env=environment(), check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with serving(serve, folder, port) as server:
        choice = answer(server, port)
    print(choice)
    assert "Paris" in choice["message"]["content"]
    assert choice["finish_reason"] == "stop"


def test_the_readmes_recipe_ends_in_an_answer(tmp_path):
    assert_answers(*recipe(), tmp_path)


def test_so_does_the_default_job_for_a_model_with_experts(tmp_path):
    quantize = ["quantd", "quantize", f"hf://{GRANITE}", "--runtime", "vllm", "-o", "small"]
    assert_answers(quantize, recipe()[1], tmp_path)

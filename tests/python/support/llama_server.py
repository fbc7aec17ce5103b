"""llama.cpp's server, on a result's folder."""

import json
import socket
import subprocess
import urllib.request
from contextlib import contextmanager

from support.ollama import DIRECT
from support.services import eventually


@contextmanager
def llama_server(folder, *flags):
    """Yields a function that posts a request."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def call(route, **request):
        body = json.dumps(request).encode() if request else None
        headers = {"Content-Type": "application/json"}
        url = urllib.request.Request(f"http://127.0.0.1:{port}/{route}", body, headers)
        with DIRECT.open(url, timeout=60) as answer:
            return json.load(answer)

    command = ["llama-server", "-m", folder / "model.gguf", "--port", str(port), "-c", "1024"]
    with subprocess.Popen([*command, *flags], stderr=subprocess.DEVNULL) as process:
        try:
            eventually("llama-server", lambda: call("health"), seconds=30)
            yield call
        finally:
            process.kill()

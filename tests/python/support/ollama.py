"""A real Ollama on loopback, which makes models of quantd's results."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def released_template(name):
    templates = Path(os.environ["QUANTD_TEST_LLAMA_SOURCE"], "models/templates")
    return (templates / f"{name}.jinja").read_text()


# Ollama has prompts of its own for these families, so it suits only models with these templates.
BUILT_IN = {"gemma4": "google-gemma-4-31B-it", "nemotron_h": "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"}


def with_template(model, folder, template):
    shutil.copytree(model, folder)
    (folder / "chat_template.jinja").write_text(template)
    return folder


def version_in(report):
    [fit] = (fit for fit in report["runtimes"] if fit["runtime"] == "ollama")
    return fit["version"]


def tool(name):
    properties = {
        "city": {"type": "string", "description": "One, or {two}"},
        "days": {"type": "integer"},
    }
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    function = {"name": name, "description": 'Says <it> & "more": é', "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = {"tools": [tool("weather"), tool("tides"), tool("clock")]}


@dataclass
class Ollama:
    environment: dict

    def call(self, route, **request):
        url = f"http://{self.environment['OLLAMA_HOST']}/api/{route}"
        body = json.dumps(request).encode() if request else None
        try:
            # If its runner crashes on start, Ollama never answers.
            with DIRECT.open(url, body, timeout=120) as answer:
                return json.load(answer)
        except urllib.error.HTTPError as error:
            raise RuntimeError(error.read().decode()) from error

    def create(self, name, folder):
        command = ["ollama", "create", name, "-f", folder / "Modelfile"]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        if done.returncode != 0:
            raise RuntimeError(done.stderr[-500:])

    def prompt(self, name, messages, **request):
        request |= {"messages": messages, "stream": False, "_debug_render_only": True}
        answer = self.call("chat", model=name, **{"options": {"num_ctx": 16384}} | request)
        return answer["_debug_info"]["rendered_template"]

    def likeliest(self, name, text):
        """The log probabilities of the 20 likeliest tokens after a text, the highest first.

        Ollama gives none if the first of them ends the text, or is only a part of a character.
        """
        request = {"prompt": text, "raw": True, "stream": False, "logprobs": True}
        options = {"num_predict": 1, "temperature": 0, "num_ctx": 256, "num_thread": 1}
        answer = self.call("generate", model=name, top_logprobs=20, options=options, **request)
        first = answer.get("logprobs", [{}])[0]
        return [token["logprob"] for token in first.get("top_logprobs", [])]


@contextmanager
def serve_ollama():
    with tempfile.TemporaryDirectory() as home, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
        probe.close()
        environment = {"PATH": os.environ["PATH"], "HOME": home, "OLLAMA_HOST": address}
        environment |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1"}
        with open(f"{home}/log", "w") as log:
            process = subprocess.Popen(["ollama", "serve"], env=environment, stdout=log, stderr=log)
        running = Ollama(environment)
        try:
            while True:
                try:
                    running.call("version")
                    break
                except OSError:
                    assert process.poll() is None
                    time.sleep(0.1)
            yield running
        finally:
            process.terminate()
            process.wait()

"""What Ollama does from 0.30, as its source has it. No registry of the tests has such a release."""

import json
import re
import subprocess
from contextlib import contextmanager

from gguf import GGUFReader

from support.hub_stand_in import RefusalError, listening, sha256


def offered_by(jinja):
    """Ollama only looks for words in a model's own template."""
    has_tools = "tools" in jinja or "tool_call" in jinja
    has_thinking = "<think>" in jinja and "</think>" in jinja
    return {name for name, has in [("tools", has_tools), ("thinking", has_thinking)] if has}


def takes_own_template(jinja, shown):
    """`shown` is from an earlier Ollama, whose rules for Go templates still hold."""
    is_built_in = re.search("^(RENDERER|PARSER) ", shown["modelfile"], re.MULTILINE)
    is_harmony = "<|start|>" in shown["template"] and "<|end|>" in shown["template"]
    offered_by_go = set(shown["capabilities"]) & {"tools", "thinking"}
    return not is_built_in and not is_harmony and len(offered_by(jinja)) > len(offered_by_go)


def as_later_ollama_asks(messages, request):
    """Returns the request to llama-server for a chat. Ollama leaves out the earlier thinking."""

    def spelled(call):
        function = call["function"]
        return call | {"function": function | {"arguments": json.dumps(function["arguments"])}}

    def passed_on(message):
        kept = {key: part for key, part in message.items() if key not in ("thinking", "images")}
        if "tool_calls" in message:
            kept["tool_calls"] = [spelled(call) for call in message["tool_calls"]]
        if "images" in message:
            urls = ({"url": f"data:image/png;base64,{image}"} for image in message["images"])
            images = ({"type": "image_url", "image_url": url} for url in urls)
            kept["content"] = [{"type": "text", "text": message["content"]}, *images]
        return kept

    asked = {"messages": [passed_on(message) for message in messages]}
    if "tools" in request:
        asked["tools"] = request["tools"]
    if "think" in request:
        asked["chat_template_kwargs"] = {"enable_thinking": request["think"]}
    return asked


class LaterOllama:
    """Has the routes for publishing. Each model is a folder of what Ollama would run."""

    def __init__(self, home):
        self.home, self.version = home, "0.30.0"
        self.blobs, self.modelfiles, self.creations = {}, {}, []

    def create(self, request):
        folder = self.home / request["model"]
        (folder / "sent").mkdir(parents=True, exist_ok=True)
        parts = []
        for name, digest in sorted(request["files"].items()):
            path = folder / "sent" / name
            path.write_bytes(self.blobs[digest])
            kind = GGUFReader(path).get_field("general.type")
            if kind and kind.contents() == "mmproj":
                path.replace(folder / "mmproj.gguf")
            else:
                parts.append(path)
        # This also joins the parts, which it finds by their names.
        command = ["llama-quantize", parts[0], folder / "model.gguf", "COPY", "1"]
        subprocess.run(command, capture_output=True, check=True)
        blobs = [sha256(path.read_bytes()) for path in folder.glob("*.gguf")]
        lines = [f"FROM /blobs/sha256-{blob}" for blob in blobs]
        self.modelfiles[request["model"]] = "\n".join([*lines, f"TEMPLATE {request['template']}"])
        self.creations.append(request)

    def answer(self, method, path, _authorization, body):
        route, _, digest = path.removeprefix("/api/").partition("/")
        match method, route:
            case "GET", "version":
                return {"version": self.version}
            case "POST", "show" if (name := json.loads(body)["model"]) in self.modelfiles:
                return {"modelfile": self.modelfiles[name]}
            case "HEAD", "blobs" if digest in self.blobs:
                return {}
            case "POST", "blobs":
                assert digest == f"sha256:{sha256(body)}"
                self.blobs[digest] = body
                return {}
            case "POST", "create":
                self.create(json.loads(body))
                return {"status": "success"}
        raise RefusalError(404, "not found")


@contextmanager
def serve_later_ollama(home):
    ollama = LaterOllama(home)
    with listening(ollama) as ollama.url:
        yield ollama

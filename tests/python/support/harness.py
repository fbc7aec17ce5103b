"""A quantd process that is driven with curl, for the benchmarks and the Python tests."""

import json
import math
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[3]
BINARY = os.environ.get("QUANTD_TEST_BINARY", str(ROOT / "target/release/quantd"))
GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN = ("--effort", "search")


def model_folder(name: str) -> Path:
    """A model's safetensors weights and small files, from the Hugging Face cache."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def run(*command: str | Path) -> str:
    """What a program printed."""
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
    return done.stdout + done.stderr


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def write_safetensors(path: Path, tensors: Mapping[str, tuple[str, list[int], Any]]) -> Path:
    """Takes each tensor's dtype and shape, and a numpy array that is repeated to fill it."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (dtype, shape, values) in tensors.items():
        start, end = end, end + math.prod(shape) * values.itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, shape, values in tensors.values():
            count = math.prod(shape)
            file.writelines(values[: count - done].data for done in range(0, count, len(values)))
    return path


def form(options: dict[str, Any]) -> list[str]:
    """curl's arguments for a job's options. A path stands for the text in that file."""
    arguments = []
    for key, value in options.items():
        text = value if isinstance(value, str | Path) else json.dumps(value)
        arguments += (
            ["-F", f"{key}=@{text}"]
            if isinstance(text, Path)
            else ["--form-string", f"{key}={text}"]
        )
    return arguments


def file_fields(path: Path) -> list[str]:
    """curl's arguments for one file, or for the files at the top of a folder."""
    files = sorted(file for file in path.iterdir() if file.is_file()) if path.is_dir() else [path]
    return [part for file in files for part in ("-F", f"file=@{file}")]


@dataclass
class Server:
    url: str
    pid: int
    log: Path

    def curl(self, route: str, *arguments: str) -> str:
        command = ["curl", "-sS", "--noproxy", "*", "--fail-with-body", self.url + route]
        done = subprocess.run([*command, *arguments], capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise RuntimeError(done.stdout or done.stderr)
        return done.stdout

    def call(self, route: str, *arguments: str) -> Any:
        return json.loads(self.curl(route, *arguments))

    def upload(self, path: Path) -> str:
        return str(self.call("/checkpoints", *file_fields(path))["id"])

    def run(self, checkpoint: Path | str, **options: Any) -> Any:
        """A job that succeeded, on files or a checkpoint's id. By default it rounds plainly."""
        options.setdefault("effort", "search")
        options.setdefault("cache", False)
        if isinstance(checkpoint, Path):
            arguments = file_fields(checkpoint) + form(options)
        else:
            arguments = form({"checkpoint_id": checkpoint, **options})
        job = self.call("/jobs?wait=3600", *arguments)
        if job["state"] != "succeeded":
            raise RuntimeError(job)
        return job

    def download(self, job: Any, folder: Path) -> Path:
        for file in job["files"]:
            route = f"/jobs/{job['id']}/files/{file['path']}"
            self.curl(route, "--create-dirs", "-o", str(folder / file["path"]))
        return folder

    def report(self, job: Any) -> Any:
        return self.call(f"/jobs/{job['id']}/report")

    def delete(self, job: Any) -> None:
        self.curl(f"/jobs/{job['id']}", "-X", "DELETE")

    def timed(self, checkpoint: str, **options: Any) -> float:
        """The seconds from asking for a job to hearing that it has succeeded."""
        start = time.perf_counter()
        job = self.run(checkpoint, **options)
        taken = time.perf_counter() - start
        self.delete(job)
        return taken

    def peak_memory_mib(self) -> float:
        return memory_mib(self.pid, "VmHWM")


def memory_mib(pid: int, key: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split(f"{key}:")[1].split()[0]) / 1024


def create_key(data: Path, *flags: str) -> str:
    command = [BINARY, "keys", "create", "--data-dir", str(data), *flags]
    return subprocess.check_output(command, text=True).strip()


@contextmanager
def serve(
    *flags: str, device: str = "cpu", data: Path | None = None, port: int = 0
) -> Iterator[Server]:
    """A server on a free port, which is killed on the way out."""
    with tempfile.TemporaryDirectory() as home:
        log = Path(home, "log")
        command = [BINARY, "serve", "--listen", f"127.0.0.1:{port}", "--device", device, *flags]
        with log.open("w") as sink:
            process = subprocess.Popen([*command, "--data-dir", data or home], stderr=sink)
        try:
            while not (listening := re.search(r"listening on (\S+);", log.read_text())):
                if process.poll() is not None:
                    raise RuntimeError(log.read_text())
                time.sleep(0.02)
            yield Server(listening[1], process.pid, log)
        finally:
            process.kill()
            process.wait()


def codes(findings: list[dict[str, Any]]) -> set[str]:
    """The codes of a list of warnings or blockers."""
    return {finding["code"] for finding in findings}

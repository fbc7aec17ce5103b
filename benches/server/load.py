"""A CPU server under load, with its data on the disk of the current folder.

Usage: python -m benches.server.load [latency] [queue] [soak]
"""

import json
import random
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import numpy as np

from support.harness import (
    ROOT,
    SMOLLM2,
    Server,
    memory_mib,
    model_folder,
    seconds,
    serve,
    write_safetensors,
)

POLLERS, POLL_SECONDS, SOAK_MINUTES = 64, 0.1, 20
SCHEMES = ["int8", "int4", "nvfp4", "fp8", "ternary"]
STATUSES: Counter[int] = Counter()


class Client:
    """One connection that is kept open, since starting curl takes longer than most calls."""

    def __init__(self, server: Server) -> None:
        self.connection = HTTPConnection(server.url.removeprefix("http://"))

    def send(self, method: str, route: str, body: bytes = b"", kind: str = "") -> bytes:
        self.connection.request(method, route, body, {"Content-Type": kind})
        response = self.connection.getresponse()
        STATUSES[response.status] += 1
        return response.read()

    def call(self, method: str, route: str, **fields: Any) -> Any:
        body = json.dumps(fields | {"cache": False}).encode() if fields else b""
        return json.loads(self.send(method, route, body) or b"null")

    def send_job(self, file: bytes) -> Any:
        head = '--x\r\nContent-Disposition: form-data; name="cache"\r\n\r\nfalse\r\n'
        head += '--x\r\nContent-Disposition: form-data; name="file"; filename="m"\r\n\r\n'
        form = head.encode() + file + b"\r\n--x--\r\n"
        return json.loads(
            self.send("POST", "/jobs?wait=600", form, "multipart/form-data; boundary=x")
        )

    def run_small(self, file: bytes) -> None:
        job = self.send_job(file)
        self.send("GET", f"/jobs/{job['id']}/files/{job['files'][0]['path']}")


@contextmanager
def fresh() -> Iterator[tuple[Server, Path, Path]]:
    """A server, its data directory, and a checkpoint of 1 MiB."""
    with tempfile.TemporaryDirectory(dir=".") as folder, serve(data=Path(folder, "data")) as server:
        draws = np.random.default_rng(0).standard_normal(2**16, dtype=np.float32)
        tensors = {f"fc{n}.weight": ("F32", [256, 256], draws) for n in range(4)}
        yield server, Path(folder, "data"), write_safetensors(Path(folder, "small"), tensors)


def spread(times: list[float]) -> str:
    return f"median {1e3 * median(times):.1f} ms, p99 {1e3 * quantiles(times, n=100)[-1]:.1f} ms"


def latency() -> None:
    with fresh() as (server, _, small), ThreadPoolExecutor(POLLERS) as pool:
        client, file = Client(server), small.read_bytes()
        times = [seconds(lambda: client.run_small(file)) for _ in range(300)]
        print(f"a job of 1 MiB, from upload to download: {spread(times)}")
        large = server.upload(model_folder(SMOLLM2))
        jobs = [
            client.call("POST", "/jobs", checkpoint_id=large, scheme="nvfp4") for _ in range(200)
        ]

        def poll(poller: int) -> list[float]:
            own, times = Client(server), []
            for _ in range(200):
                time.sleep(random.uniform(0, 2 * POLL_SECONDS))
                times.append(seconds(lambda: own.send("GET", f"/jobs/{jobs[poller]['id']}")))
            return times

        times = [taken for polls in pool.map(poll, range(POLLERS)) for taken in polls]
        assert client.call("GET", f"/jobs/{jobs[-1]['id']}")["state"] == "queued"
        print(
            f"{POLLERS} clients that poll 10 times a second, with the worker busy: {spread(times)}"
        )


def behind_a_long_job(count: int) -> dict[str, float]:
    """The seconds that some calls take while so many jobs are queued."""
    with fresh() as (server, _, small):
        client, stored = Client(server), server.upload(small)
        long = {"checkpoint_id": server.upload(model_folder(SMOLLM2)), "effort": "calibrated"}
        blocker = client.call("POST", "/jobs", **long, calibration_tokens=2**18)
        jobs = []

        def submit() -> None:
            jobs.append(client.call("POST", "/jobs", checkpoint_id=stored)["id"])

        def listing(route: str) -> float:
            return median(seconds(lambda: client.send("GET", route)) for _ in range(200))

        def wait_for(job: int) -> None:
            client.call("GET", f"/jobs/{jobs[job]}?wait=600")

        figures = {"submitting": median([seconds(submit) for _ in range(count)][-100:])}
        for route in ("/jobs", "/jobs?state=queued", "/jobs?state=running"):
            figures[route] = listing(route)
        client.call("POST", f"/jobs/{blocker['id']}/cancel")
        wait_for(0)
        return figures | {"claiming and running": seconds(lambda: wait_for(199)) / 199}


def queue() -> None:
    few, many = behind_a_long_job(200), behind_a_long_job(10_200)
    for name in few:
        print(f"{name}: {1e3 * few[name]:.2f} ms, and {1e3 * many[name]:.2f} ms with 10,000 more")


def chores(server: Server, small: Path, large: str, tiny: str) -> list[Callable[[], None]]:
    """What one client does in the soak. Each removes what it made."""
    client, file = Client(server), small.read_bytes()

    def finish(job: Any) -> None:
        route = f"/jobs/{job['id']}"
        client.call("GET", f"{route}?wait=600")
        for part in ("report?format=html", "report?format=csv", "archive", "verdict", "events"):
            client.send("GET", f"{route}/{part}")
        rows = json.dumps({"rows": [{"job_id": job["id"]}]}).encode()
        comparison = json.loads(client.send("POST", "/comparisons?wait=600", rows))
        client.call("DELETE", f"/comparisons/{comparison['id']}")
        client.call("DELETE", route)

    def cancel() -> None:
        job = client.call("POST", "/jobs", checkpoint_id=large, scheme=random.choice(SCHEMES))
        time.sleep(random.uniform(0, 0.5))
        finish(client.call("POST", f"/jobs/{job['id']}/cancel"))

    def upload_in_parts() -> None:
        route = f"/checkpoints/{client.call('POST', '/checkpoints')['id']}"
        for part in (2, 1):
            client.send("PUT", f"{route}/files/m?part={part}", (file[:999], file[999:])[part - 1])
        client.call("POST", f"{route}/complete")
        client.call("DELETE", route)

    def hang_up() -> None:
        head = "POST /jobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999999\r\n"
        head += "Content-Type: multipart/form-data; boundary=x\r\n\r\n--x\r\n"
        head += 'Content-Disposition: form-data; name="file"\r\n\r\n'
        with socket.create_connection((client.connection.host, client.connection.port)) as cut_off:
            cut_off.sendall(head.encode() + file)

    def send_bad_file() -> None:
        assert "code" in client.send_job(file[: random.randrange(len(file))])

    calibrated = {"effort": "calibrated", "calibration_tokens": 1024, "evaluate": True}
    return [
        lambda: finish(client.send_job(file)),
        lambda: finish(
            client.call("POST", "/jobs", checkpoint_id=large, scheme=random.choice(SCHEMES))
        ),
        lambda: finish(
            client.call("POST", "/jobs", checkpoint_id=tiny, scheme="q4_0", **calibrated)
        ),
        cancel,
        upload_in_parts,
        hang_up,
        send_bad_file,
    ]


def soak() -> None:
    """Eight clients do mixed chores. After each minute they pause, and the server is looked at."""
    with fresh() as (server, data, small), ThreadPoolExecutor(8) as pool:
        models = ROOT / "tests/fixtures/models"
        files = [
            models / "llama/config.json",
            models / "llama/model.safetensors",
            models / "tokenizer.json",
        ]
        tiny = server.call("/checkpoints", *(f"-Ffile=@{file}" for file in files))["id"]
        large = server.upload(model_folder(SMOLLM2))

        def work(_: int) -> None:
            choices, end = chores(server, small, large, tiny), time.monotonic() + 60
            while time.monotonic() < end:
                random.choice(choices)()

        for minute in range(1, SOAK_MINUTES + 1):
            list(pool.map(work, range(8)))
            time.sleep(1)
            descriptors = len(list(Path(f"/proc/{server.pid}/fd").iterdir()))
            stored = sum(path.is_file() for path in data.rglob("*"))
            memory = memory_mib(server.pid, "VmRSS")
            print(
                f"minute {minute}: {memory:.0f} MiB, {descriptors} descriptors, {stored} files",
                flush=True,
            )
        print("statuses:", dict(sorted(STATUSES.items())))


if __name__ == "__main__":
    for part in (latency, queue, soak):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()

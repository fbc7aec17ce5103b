"""One tenant's 1,000 clients send the worst that the limits allow, while another runs small jobs.

Usage: python -m benches.server.overload [SECONDS]

The server has the budget that a container of 2 GiB gives it. Its data is in the current folder.
"""

import asyncio
import contextlib
import io
import json
import random
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import numpy as np
import psutil

from support.harness import BINARY, ROOT, Server, serve, write_safetensors

BUDGET, CLIENTS, MANY_TENSORS = 2**31 // 3, 1000, 200_000
MODELS = ROOT / "tests/fixtures/models"
FORM = "multipart/form-data; boundary=x"


def form(file: bytes, **options: str) -> bytes:
    part = '--x\r\nContent-Disposition: form-data; name="{}"{}\r\n\r\n'
    fields = "".join(part.format(key, "") + f"{value}\r\n" for key, value in options.items())
    return (fields + part.format("file", '; filename="m"')).encode() + file + b"\r\n--x--\r\n"


def packed(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def weights(count: int, shape: list[int]) -> bytes:
    draws = np.random.default_rng(0).standard_normal(2**16, dtype=np.float32)
    with tempfile.NamedTemporaryFile() as file:
        tensors = {f"layers.{n}.weight": ("F32", shape, draws) for n in range(count)}
        return write_safetensors(Path(file.name), tensors).read_bytes()


def with_tokenizer(model: dict[str, Any]) -> bytes:
    files = {
        name: (MODELS / "llama" / name).read_bytes()
        for name in ("config.json", "model.safetensors")
    }
    return packed(files | {"tokenizer.json": json.dumps({"model": model}).encode()})


class Tenant:
    """Each call has a connection of its own."""

    def __init__(self, server: Server, data: Path, name: str) -> None:
        command = [BINARY, "keys", "create", "--data-dir", str(data), "--tenant", name]
        self.key = subprocess.check_output(command, text=True).strip()
        self.port = int(server.url.rsplit(":", 1)[1])

    async def send(
        self,
        method: str,
        route: str,
        body: bytes = b"",
        kind: str = "",
        withheld: int = 0,
        stall: float = 0,
        keep: int = 2**20,
    ) -> tuple[int, bytes]:
        """Announces `withheld` bytes more than it sends, and stalls before it reads the answer."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        try:
            head = f"{method} {route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            head += f"Authorization: Bearer {self.key}\r\nContent-Type: {kind}\r\n"
            writer.write(f"{head}Content-Length: {len(body) + withheld}\r\n\r\n".encode())
            for start in range(0, len(body), 2**16):
                writer.write(body[start : start + 2**16])
                await writer.drain()
            await asyncio.sleep(stall)
            status, answer = int((await reader.readuntil(b"\r\n\r\n")).split()[1]), b""
            while piece := await reader.read(2**20):
                answer += piece if len(answer) < keep else b""
            return status, answer
        finally:
            writer.close()

    async def call(self, route: str, body: bytes, kind: str = FORM) -> Any:
        return json.loads((await self.send("POST", route, body, kind, keep=2**30))[1])


Attack = Callable[[], Awaitable[int]]


async def attacks(tenant: Tenant, published: Path) -> dict[str, tuple[int, Attack]]:
    """Each with how many of a hundred clients send it."""

    def sending(*request: Any, **manner: Any) -> Attack:
        async def attack() -> int:
            return (await tenant.send(*request, **manner))[0]

        return attack

    def leaving(attack: Attack, seconds: float) -> Attack:
        return lambda: asyncio.wait_for(attack(), seconds)

    tiny, small = weights(1, [8, 128]), weights(4, [256, 256])
    large = await tenant.call("/jobs?wait=600", form(weights(MANY_TENSORS, [1])))
    stored = (await tenant.call("/checkpoints", form(small)))["id"]
    model = (
        await tenant.call(
            "/checkpoints",
            form(with_tokenizer(json.loads((MODELS / "tokenizer.json").read_text())["model"])),
        )
    )["id"]
    unigram = with_tokenizer(
        {"type": "Unigram", "unk_id": 0, "vocab": [["?", 0], ["a" * 100_000, -1]]}
    )
    word_piece = with_tokenizer(
        {
            "type": "WordPiece",
            "unk_token": "?",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 10**9,
            "vocab": {"?": 0, "a": 1, "##a": 2},
        }
    )
    text_job = {"checkpoint_id": model, "evaluate": True, "evaluation_text": "word " * 660_000}
    text_request = json.dumps(text_job | {"cache": False}).encode()

    def with_objects(name: str, objects: int) -> bytes:
        """A model whose plan for GGUF reads this file."""
        files = {file.name: file.read_bytes() for file in (MODELS / "llama").iterdir()}
        files["tokenizer.json"] = (MODELS / "tokenizer.json").read_bytes()
        rest = files.get(name, b'{"b":0}').lstrip()[1:]
        files[name] = b'{"a":[' + b'{"a":0},' * objects + b"0]," + rest
        return form(packed(files), scheme="q4_0")

    async def submit_and_cancel() -> int:
        status, job = await tenant.send("POST", "/jobs", text_request)
        return (
            (await tenant.send("POST", f"/jobs/{json.loads(job)['id']}/cancel"))[0]
            if status == 202
            else status
        )

    async def complete_while_sending() -> int:
        status, opened = await tenant.send("POST", "/checkpoints")
        if status != 201:
            return status
        route = f"/checkpoints/{json.loads(opened)['id']}"
        send = sending("PUT", f"{route}/files/m?part=1", tiny)
        await send()
        return max(await asyncio.gather(send(), sending("POST", f"{route}/complete")()))

    async def publish_large(wait: int = 60) -> int:
        places = ",".join(str(published / str(place)) for place in random.sample(range(16), 4))
        request = {"checkpoint_id": large["checkpoint_id"], "destination": places}
        body = json.dumps(request | {"overwrite": True}).encode()
        return (await tenant.send("POST", f"/jobs?wait={wait}", body))[0]

    # Most later ones are refused, so these make sure that publishing goes on.
    await asyncio.gather(*(publish_large(wait=0) for _ in range(8)))
    result, job = (
        f"/jobs/{large['id']}",
        {"checkpoint_id": stored, "priority": "high", "cache": False},
    )
    runaway = form(word_piece, evaluate="true", evaluation_text="a" * 60_000)
    return {
        "small archives": (36, sending("POST", "/checkpoints", form(packed({"m": tiny})), FORM)),
        "stack overflows": (4, sending("POST", "/plans", form(unigram, evaluate="true"), FORM)),
        "runaway tokenizers": (4, leaving(sending("POST", "/plans", runaway, FORM), 15)),
        "60 MiB of objects": (
            2,
            sending("POST", "/plans", with_objects("config.json", 60 << 17), FORM),
        ),
        "the largest configuration": (
            1,
            sending("POST", "/plans", with_objects("config.json", 99_000), FORM),
        ),
        "the largest other JSON": (
            1,
            sending("POST", "/plans", with_objects("tokenizer_config.json", 490_000), FORM),
        ),
        "large reports": (4, sending("GET", f"{result}/report?format=csv")),
        "large plans": (
            2,
            sending(
                "POST", "/plans", json.dumps({"checkpoint_id": large["checkpoint_id"]}).encode()
            ),
        ),
        "large results, published": (4, publish_large),
        "urgent jobs": (4, sending("POST", "/jobs?wait=60", json.dumps(job).encode())),
        "texts, cancelled": (2, submit_and_cancel),
        "completing twice": (4, complete_while_sending),
        "lists": (2, sending("GET", "/jobs?limit=1000")),
        "stalled forms": (
            10,
            leaving(sending("POST", "/jobs", bytes(10**6), FORM, withheld=10**8), 30),
        ),
        "stalled JSON": (10, leaving(sending("POST", "/jobs", b" " * 4_000_000, withheld=1), 30)),
        "stalled downloads": (10, leaving(sending("GET", f"{result}/report", stall=60), 30)),
    }


async def repeat(attack: Attack, outcomes: Counter[int | str]) -> None:
    while True:
        await asyncio.sleep(random.uniform(0, 5))
        try:
            outcomes[await attack()] += 1
        except TimeoutError:
            outcomes["left"] += 1
        except (OSError, asyncio.IncompleteReadError):
            outcomes["cut off"] += 1


async def time_small_jobs(tenant: Tenant, seconds: float) -> list[float]:
    request, times, end = (
        form(weights(4, [256, 256]), cache="false"),
        [],
        time.monotonic() + seconds,
    )
    while (start := time.monotonic()) < end:
        job = await tenant.call("/jobs?wait=600", request)
        status, _ = await tenant.send("GET", f"/jobs/{job['id']}/files/{job['files'][0]['path']}")
        if status != 200:
            raise RuntimeError(f"the download gave {status}")
        times.append(time.monotonic() - start)
        await asyncio.sleep(0.2)
    return times


async def watch_memory(server: Server, totals: list[float]) -> None:
    """Adds the memory of the server and its child processes together, ten times a second."""
    process = psutil.Process(server.pid)
    while True:
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [process, *process.children()]
            # A child that has not started its program yet shares the server's memory.
            sizes = {
                member.memory_info().rss for member in family if member.cmdline()[1:2] != ["serve"]
            }
            totals.append((process.memory_info().rss + sum(sizes)) / 2**20)
        await asyncio.sleep(0.1)


async def measure(server: Server, home: Path, seconds: float) -> None:
    hostile, other = (Tenant(server, home / "data", name) for name in ("hostile", "other"))
    mix = await attacks(hostile, home / "published")
    print(f"The job of {MANY_TENSORS} tensors peaks at {server.peak_memory_mib():.0f} MiB")
    # This resets the peak.
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")
    outcomes: dict[str, Counter[int | str]] = defaultdict(Counter)
    totals: list[float] = []
    clients = [
        asyncio.create_task(repeat(attack, outcomes[name]))
        for name, (share, attack) in mix.items()
        for _ in range(share * CLIENTS // 100)
    ]
    watcher = asyncio.create_task(watch_memory(server, totals))
    times = await time_small_jobs(other, seconds)
    for client in (*clients, watcher):
        client.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await client
    for name, counts in outcomes.items():
        print(f"{name}: {dict(counts)}")
    print(
        f"{len(clients)} clients, {sum(counts[500] for counts in outcomes.values())} answers of 500"
    )
    p99 = quantiles(times, n=100, method="inclusive")[-1]
    print(f"{len(times)} small jobs: median {median(times):.2f} s, p99 {p99:.2f} s")
    print(f"{len(list(home.glob('published/*/quantd-manifest.json')))} places hold a result")
    peak = server.peak_memory_mib()
    print(f"{server.call('/healthz')['status']}, peak {peak:.0f} MiB, {peak * 2**20 / BUDGET:.2f}x")
    print(f"With its child processes: median {median(totals):.0f} MiB, peak {max(totals):.0f} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as folder:
        top = Path(folder).resolve()
        (top / "published").mkdir()
        flags = ["--max-memory-bytes", str(BUDGET), "--destination-root", str(top / "published")]
        with serve(*flags, data=top / "data") as running:
            asyncio.run(measure(running, top, float(sys.argv[1]) if sys.argv[1:] else 300))

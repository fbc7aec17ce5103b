"""What transfers add to a job: a 7 GB checkpoint in 4 shards, to and from a server on loopback.

Usage: python -m benches.speed.transfers cpu|cuda [LAYERS]

Everything is on tmpfs. `jobs.py` has llm-compressor's time for the same files, in place.
Each time is the median of three.
"""

import os
import re
import shutil
import sys
import tempfile
import threading
import time
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from statistics import median

from benches.common import limits
from benches.common.random_llama import RandomLlama
from support.harness import BINARY, PLAIN, Server, file_fields, run, seconds, serve

RUNS = 3


class Discard(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        left, buffer = int(self.headers["Content-Length"]), memoryview(bytearray(1 << 20))
        while left:
            left -= self.rfile.readinto(buffer[:left])
        self.send_response_only(204)
        self.end_headers()


def curl_alone(model: Path) -> float:
    """The time that curl takes to send the form to a server that does nothing with it."""
    with HTTPServer(("127.0.0.1", 0), Discard) as sink:
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        command = ["curl", "-sS", "--noproxy", "*", f"http://127.0.0.1:{sink.server_port}"]
        taken = median(seconds(lambda: run(*command, *file_fields(model))) for _ in range(RUNS))
        sink.shutdown()
    return taken


def clear(server: Server) -> None:
    for kind in ("jobs", "checkpoints"):
        for item in server.call(f"/{kind}")["items"]:
            server.curl(f"/{kind}/{item['id']}", "-X", "DELETE")


def upload(server: Server, model: Path) -> float:
    clear(server)
    return seconds(lambda: server.upload(model))


def file_to_file(server: Server, model: Path) -> dict[str, float]:
    """Returns the seconds in all and in each phase, and each side's seconds of all cores.

    The job and the download begin during the upload, so their phases are what is left after it.
    """
    clear(server)
    output = model.with_name("result")
    shutil.rmtree(output, ignore_errors=True)
    options = ["--scheme", "int4", "--format", "compressed-tensors", "--server", server.url]
    server_before = limits.core_seconds(server.pid)
    client_before = os.times()
    start = time.time()
    run(BINARY, "quantize", model, "-o", output, *PLAIN, *options)
    end = time.time()
    client_after = os.times()
    server_user, server_system = limits.core_seconds(server.pid) - server_before
    job = server.call("/jobs")["items"][0]
    opened = datetime.fromisoformat(
        server.call(f"/checkpoints/{job['checkpoint_id']}")["created_at"]
    ).timestamp()
    accepted = datetime.fromisoformat(job["created_at"]).timestamp()
    finished = datetime.fromisoformat(job["finished_at"]).timestamp()
    answers = re.findall(r"^(\S+) .*/complete .*duration_ms=(\d+)", server.log.read_text(), re.M)
    uploaded = datetime.fromisoformat(answers[-1][0]).timestamp()
    completing = int(answers[-1][1]) / 1e3
    return {
        "in all": end - start,
        "planning": opened - start,
        "sending": uploaded - opened - completing,
        "waiting for the files' digests": completing,
        "the rest of the job": finished - uploaded,
        "the rest of the download": end - finished,
        "the job's head start": uploaded - accepted,
        "the client's cores, user": client_after.children_user - client_before.children_user,
        "the client's cores, system": client_after.children_system - client_before.children_system,
        "the server's cores, user": server_user,
        "the server's cores, system": server_system,
    }


def main(device: str, layers: int, folder: Path) -> None:
    model = RandomLlama(layers=layers, shards=4).write(folder / "model")
    sizes = [file.stat().st_size for file in model.glob("*.safetensors")]
    hashing, writing = limits.hashing(1), limits.writing(folder, max(sizes), 1)
    print(f"{sum(sizes) / 1e9:.2f} GB. One core hashes it in {sum(sizes) / hashing:.2f} s")
    print(f"and its largest shard in {max(sizes) / hashing:.2f} s")
    print(f"One thread writes it in {sum(sizes) / writing:.2f} s")
    print(f"curl alone sends it in {curl_alone(model):.2f} s", flush=True)
    with serve(device=device, data=folder / "data") as server:
        print(f"curl -F: {median(upload(server, model) for _ in range(RUNS)):.2f} s", flush=True)
        file_to_file(server, model)
        runs = [file_to_file(server, model) for _ in range(RUNS)]
        print("quantd quantize --server, int4, file to file:")
        for figure in runs[0]:
            print(f"  {figure}: {median(times[figure] for times in runs):.2f} s")
        print(f"the server's peak memory: {server.peak_memory_mib():.0f} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 15, Path(scratch))

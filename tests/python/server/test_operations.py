"""Large uploads, a disk that really fills, and sources on servers that we did not write."""

import hashlib
import json
import os
import shutil
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import boto3
import numpy as np
import pytest
from moto.server import ThreadedMotoServer
from safetensors.numpy import save_file

from support.harness import serve
from support.services import eventually

PART_BYTES = 96_000_000


def write_weights(path, rows):
    size = rows * 4096 * 4
    header = json.dumps({"w": {"dtype": "F32", "shape": [rows, 4096], "data_offsets": [0, size]}})
    draws = np.random.default_rng(0).standard_normal((256, 4096), dtype=np.float32)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header.encode())
        file.writelines((draws * (1 + index)).tobytes() for index in range(rows // 256))


@pytest.mark.slow
def test_two_gibibytes_cut_off_and_resumed_give_the_result_of_an_unbroken_upload(tmp_path):
    path, data = tmp_path / "model.safetensors", tmp_path / "data"
    write_weights(path, 2**17)
    numbers = range(1, path.stat().st_size // PART_BYTES + 2)

    def send(server, number):
        with path.open("rb") as file:
            part = os.pread(file.fileno(), PART_BYTES, (number - 1) * PART_BYTES)
        url = f"{server.url}{route}?part={number}&sha256={hashlib.sha256(part).hexdigest()}"
        subprocess.run(
            ["curl", "-fsS", "-T", "-", url], input=part, check=True, capture_output=True
        )

    with serve(data=data) as server, ThreadPoolExecutor(3) as pool:
        checkpoint = server.call("/checkpoints", "-X", "POST")["id"]
        route = f"/checkpoints/{checkpoint}/files/model.safetensors"
        list(pool.map(lambda number: send(server, number), numbers[::2]))
        cut_off = socket.create_connection(("127.0.0.1", int(server.url.rsplit(":", 1)[1])))
        head = f"PUT {route}?part=2 HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Content-Length: {PART_BYTES}\r\n\r\n"
        cut_off.sendall(head.encode() + bytes(PART_BYTES // 2))
    cut_off.close()

    with serve(data=data) as server, ThreadPoolExecutor(3) as pool, path.open("rb") as file:
        held = [part["part"] for part in server.call(f"/checkpoints/{checkpoint}")["parts"]]
        assert held == list(numbers[::2])
        assert len(os.listdir(data / "blobs")) == len(held)
        list(pool.map(lambda number: send(server, number), set(numbers) - set(held)))
        digests = {"sha256": {path.name: hashlib.file_digest(file, "sha256").hexdigest()}}
        server.call(f"/checkpoints/{checkpoint}/complete", "-d", json.dumps(digests))
        assert (
            server.run(checkpoint, effort="fast")["files"]
            == server.run(path, effort="fast")["files"]
        )


@pytest.fixture
def small_disk(tmp_path):
    """Mounting needs root."""
    (tmp_path / "disk").mkdir()
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", tmp_path / "disk"], check=True
    )
    yield tmp_path / "disk"
    subprocess.run(["umount", tmp_path / "disk"], check=True)


def test_a_full_disk_gives_a_clear_error_and_loses_nothing(small_disk, tmp_path):
    write_weights(tmp_path / "small", 256)
    write_weights(tmp_path / "large", 4096)
    with serve("--min-free-bytes", "0", data=small_disk) as server:
        job = server.run(tmp_path / "small")
        stored = sorted(os.listdir(small_disk / "blobs"))
        with pytest.raises(RuntimeError, match=r"disk_full.*needs \d+ bytes"):
            server.upload(tmp_path / "large")
        with pytest.raises(RuntimeError, match="disk_full"):
            server.call(
                "/checkpoints", "-F", f"file=@{tmp_path}/large", "-H", "Transfer-Encoding: chunked"
            )

        # A deleted file keeps its room until the last write to it has ended.
        eventually("the room", lambda: shutil.disk_usage(small_disk).free > 20e6)
        subprocess.run(["dd", "if=/dev/zero", f"of={small_disk}/filler", "bs=4k"], check=False)
        with pytest.raises(RuntimeError, match="disk_full"):
            server.run(job["checkpoint_id"])
        with pytest.raises(RuntimeError, match="disk_full"):
            server.call("/checkpoints", "-X", "POST")
        result = server.download(job, tmp_path / "out") / "model.safetensors"
        assert hashlib.sha256(result.read_bytes()).hexdigest() == job["files"][0]["sha256"]
        assert sorted(os.listdir(small_disk / "blobs")) == stored

        (small_disk / "filler").unlink()
        assert server.run(job["checkpoint_id"])["files"] == job["files"]


def test_an_overwrite_that_fills_the_disk_leaves_the_old_model(small_disk, tmp_path):
    write_weights(tmp_path / "small", 256)
    write_weights(tmp_path / "large", 4096)
    place = small_disk / "model"
    with serve("--destination-root", str(small_disk)) as server:
        server.run(tmp_path / "small", destination=str(place))
        old = {file.name: file.read_bytes() for file in place.iterdir()}
        options = [f"-Fdestination={place}", "-Foverwrite=true", "-Fscheme=f32"]
        route = f"/jobs/{server.call('/jobs', f'-Ffile=@{tmp_path}/large', *options)['id']}"
        error = eventually("a failure", lambda: server.call(route)["publications"][0]["error"])
        server.call(f"{route}/cancel", "-X", "POST")
        server.call(f"{route}?wait=60")
    assert "No space left" in error
    assert {file.name: file.read_bytes() for file in place.iterdir()} == old


def test_a_disk_that_something_else_fills_is_freed_through_the_api(small_disk, tmp_path):
    def fill():
        with (small_disk / "filler").open("ab") as filler:
            subprocess.run(["cat", "/dev/zero"], stdout=filler, check=False)

    write_weights(tmp_path / "weights", 256)
    with serve("--min-free-bytes", "0", data=small_disk) as server:
        first, second = (server.run(tmp_path / "weights") for _ in range(2))
        fill()
        server.delete(first)
    fill()
    with serve("--min-free-bytes", "0", data=small_disk) as server:
        fill()
        server.delete(second)
        assert os.listdir(small_disk / "blobs") == []
        server.run(tmp_path / "weights")

        os.truncate(small_disk / "quantd.reserve", 0)
        fill()
        with pytest.raises(RuntimeError, match="the disk, which is full"):
            server.call("/readyz")


def test_an_s3_prefix_under_a_root_is_fetched_and_no_other(tmp_path, monkeypatch):
    store = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    store.start()
    endpoint = f"http://127.0.0.1:{store.get_host_and_port()[1]}"
    settings = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "ALLOW_HTTP": "true"}
    for key, value in (
        settings | {"ENDPOINT_URL": endpoint, "DEFAULT_REGION": "us-east-1"}
    ).items():
        monkeypatch.setenv(f"AWS_{key}", value)
    path, client = tmp_path / "model.safetensors", boto3.client("s3", endpoint_url=endpoint)
    save_file({"w": np.random.default_rng(0).random((8, 64))}, path)
    client.create_bucket(Bucket="models")
    for key in ("team/my modèle/model.safetensors", "team-b/model.safetensors"):
        client.upload_file(str(path), "models", key)

    with serve("--source-root", "s3://models/team") as server:

        def fetch(source):
            return server.call(
                "/jobs?wait=60", "-d", json.dumps({"source": source, "cache": False})
            )

        expected = server.run(path)["files"]
        assert fetch("s3://models/team/my modèle/")["files"] == expected
        assert fetch("s3://models/team/my modèle/model.safetensors")["files"] == expected
        for source in ("s3://models/team-b", "s3://models/team/../team-b", "s3://other/team"):
            with pytest.raises(RuntimeError, match="source_not_allowed"):
                fetch(source)
    store.stop()

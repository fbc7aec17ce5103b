"""A server is killed at seeded moments while it replaces a model, on disk and in S3."""

import json
import os
import random
import signal
import time
import urllib.request
from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.cluster import HTTP
from support.harness import BINARY
from support.hub_stand_in import sha256
from support.services import BUCKET, Daemon, eventually, free_ports, s3_client, services

MANIFEST, JOURNAL, KILLS = "quantd-manifest.json", "quantd-replacing.json", 100


def write_model(folder, seed):
    """Two models have some names in common, and some that only their manifests tell of."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"seed": seed}))
    for number in range(4):
        weights = np.random.default_rng([seed, number]).standard_normal((16, 64), np.float32)
        save_file({f"w{number}": weights}, folder / f"part-{number}.safetensors")
        (folder / f"NOTICE-{seed}-{number}").write_text(f"{seed}")


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    """A destination, the variables that it needs, and a function that reads its files."""
    if request.param == "disk":
        folder = tmp_path / "published"
        folder.mkdir()
        yield str(folder), {}, lambda: {file.name: file.read_bytes() for file in folder.iterdir()}
        return
    with services() as (_, settings):
        s3 = s3_client(settings)

        def read():
            listed = s3.list_objects_v2(Bucket=BUCKET, Prefix="out/").get("Contents", [])
            get = lambda key: s3.get_object(Bucket=BUCKET, Key=key)["Body"].read()  # noqa: E731
            return {item["Key"].removeprefix("out/"): get(item["Key"]) for item in listed}

        yield f"s3://{BUCKET}/out", settings, read


@pytest.mark.slow
def test_a_killed_overwrite_never_mixes_two_models_and_ends_with_the_new_one(place, tmp_path):
    (destination, settings, read), (port,) = place, free_ports(1)
    url = f"http://127.0.0.1:{port}"
    command = [BINARY, "serve", "--listen", f"127.0.0.1:{port}", "--data-dir", tmp_path / "data"]
    command += ["--lease", "2s", "--source-root", tmp_path, "--destination-root", destination]
    probe = lambda: HTTP.open(f"{url}/readyz")  # noqa: E731
    server = Daemon(tmp_path / "log", command, probe, env=os.environ | settings)

    def call(route, **body):
        request = urllib.request.Request(url + route, json.dumps(body).encode() if body else None)
        return json.load(HTTP.open(request, timeout=120))

    def overwrite(checkpoint):
        fields = {"checkpoint_id": checkpoint, "destination": destination, "overwrite": True}
        return call("/jobs", **fields)["id"]

    def digests():
        return {path: sha256(content) for path, content in read().items()}

    def finish(job):
        assert call(f"/jobs/{job}?wait=60")["publications"][0]["state"] == "published"

    server.start()
    try:
        checkpoints, models, seconds = [], [], []
        for seed in range(2):
            write_model(tmp_path / f"model{seed}", seed)
            fetched = call("/jobs?wait=60", source=str(tmp_path / f"model{seed}"))
            checkpoints.append(fetched["checkpoint_id"])
        for checkpoint in checkpoints * 3:
            job, start = overwrite(checkpoint), time.monotonic()
            finish(job)
            seconds.append(time.monotonic() - start)
            models.append(digests())
        assert models[:2] * 3 == models

        moments, seen = random.Random(25), Counter()
        for kill in range(KILLS):
            new, old = models[kill % 2], models[1 - kill % 2]
            job = overwrite(checkpoints[kill % 2])
            time.sleep(moments.uniform(0, min(seconds[2:])))
            server.stop(signal.SIGKILL)
            # S3 may still be carrying out the last request.
            time.sleep(0.05)
            found = eventually("the files", digests)
            is_swapping = found.pop(JOURNAL, None) is not None
            visible = {item for item in found.items() if not item[0].startswith(".")}
            assert visible <= old.items() or visible <= new.items(), kill
            is_whole = visible in (old.items(), new.items())
            assert is_whole or (is_swapping and MANIFEST not in found), kill
            seen["swapping" if is_swapping else "old" if visible == old.items() else "new"] += 1
            server.start()
            finish(job)
            assert digests() == new, kill
        print(dict(seen))
        assert seen["old"]
        assert seen["swapping"]
    finally:
        server.stop(signal.SIGKILL)

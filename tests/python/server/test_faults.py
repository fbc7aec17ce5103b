"""200 jobs on a cluster in which everything fails in turn."""

import hashlib
import itertools
import json
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save

from support.cluster import LEASE_SECONDS, Cluster, form
from support.harness import serve
from support.services import eventually, services

JOBS = 200
SCHEMES = ["int8", "int4", "ternary", "fp8", "nvfp4", "mxfp4", "f32"]


def model(rows):
    draws = np.random.default_rng(rows).standard_normal((rows, 4096), dtype=np.float32)
    return save({"w": draws})


@pytest.fixture
def cluster(tmp_path):
    with services() as (daemons, settings), Cluster(tmp_path, daemons, settings) as running:
        yield running


def faults(cluster):
    def kill(daemon):
        daemon.stop(signal.SIGKILL)
        daemon.start()

    def freeze():
        worker = cluster.busy_worker()
        time.sleep(3 * LEASE_SECONDS)
        worker.process.send_signal(signal.SIGCONT)

    def restart(name, how):
        cluster.daemons[name].stop(how)
        time.sleep(1.5 * LEASE_SECONDS)
        cluster.daemons[name].start()

    return [
        lambda: kill(cluster.busy_worker()),
        lambda: kill(cluster.replicas[0]),
        freeze,
        lambda: restart("postgres", signal.SIGQUIT),
        lambda: kill(cluster.replicas[1]),
        lambda: restart("nats", signal.SIGKILL),
        lambda: kill(cluster.busy_worker()),
        lambda: restart("s3", signal.SIGTERM),
    ]


def undisturbed_digests(files, folder):
    digests = {}
    with serve() as server:
        for size, scheme in itertools.product(files, SCHEMES):
            (folder / "model.safetensors").write_bytes(files[size])
            job = server.run(folder / "model.safetensors", scheme=scheme)
            digests[size, scheme] = job["files"][0]["sha256"]
    return digests


@pytest.mark.slow
def test_every_accepted_job_ends_once_with_the_right_bytes_and_leaves_no_orphan(cluster, tmp_path):
    # The large one takes several parts in S3.
    files = {"small": model(64), "large": model(1280)}
    expected = undisturbed_digests(files, tmp_path)
    body, kind = form(files["large"], {})
    stored = json.loads(cluster.call("/checkpoints", body, **{"Content-Type": kind}))["id"]
    cases = [("small" if n % 3 == 0 else "large", SCHEMES[n % len(SCHEMES)]) for n in range(JOBS)]
    steps, turns = faults(cluster), threading.Semaphore(0)

    def submit(number):
        size, scheme = cases[number]
        assert turns.acquire(timeout=600)
        time.sleep(0.3)
        by_id = stored if size == "large" and number % 5 else None
        return cluster.submit(f"job-{number}", files[size], scheme, by_id)

    with ThreadPoolExecutor(4) as pool:
        submitted = pool.map(submit, range(JOBS))
        try:
            for fault in steps:
                turns.release(JOBS // len(steps))
                time.sleep(1)
                fault()
        finally:
            turns.release(JOBS)
        ids = list(submitted)

    jobs = []
    for id, case in zip(ids, cases, strict=True):
        jobs.append(job := json.loads(cluster.call(f"/jobs/{id}?wait=55")))
        assert job["state"] == "succeeded", job
        result = cluster.call(f"/jobs/{job['id']}/files/model.safetensors")
        assert hashlib.sha256(result).hexdigest() == job["files"][0]["sha256"] == expected[case]
    assert cluster.unexpected == []
    assert sorted(cluster.sql("SELECT id FROM tasks")) == sorted(ids)
    logs = "".join(worker.log.read_text() for worker in cluster.workers)
    published = re.findall(r'job\.id="([^"]+)".*job succeeded', logs)
    assert JOBS - len(steps) <= len(published) == len(set(published))
    retried = sum(job["attempt"] > 1 for job in jobs)
    print(f"{retried} jobs ran more than once")
    assert retried >= 2

    named = set(cluster.sql("SELECT blob FROM parts UNION SELECT report_blob FROM tasks"))
    eventually("orphans to go", lambda: cluster.blobs() == named, seconds=200)
    eventually("unfinished parts to go", lambda: not cluster.unfinished_parts())
    for route in [*(f"/jobs/{id}" for id in ids), f"/checkpoints/{stored}"]:
        cluster.call(route, method="DELETE")
    left = "SELECT blob FROM pending_blobs UNION SELECT id FROM checkpoints"
    eventually("nothing to be left", lambda: not cluster.blobs() and not cluster.sql(left))
    assert cluster.sql("SELECT stored_bytes FROM tenants") == ["0"]

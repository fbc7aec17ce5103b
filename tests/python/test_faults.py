"""200 jobs on a cluster in which everything fails in turn."""

import hashlib
import itertools
import json
import os
import re
import signal
import subprocess
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save
from services import BUCKET, Daemon, eventually, free_ports, s3_client, services

from harness import BINARY, serve

JOBS = 200
LEASE_SECONDS = 4
SCHEMES = ["int8", "int4", "ternary", "fp8", "nvfp4", "mxfp4", "f32"]
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def model(rows):
    draws = np.random.default_rng(rows).standard_normal((rows, 4096), dtype=np.float32)
    return save({"w": draws})


class Cluster:
    def __init__(self, home, daemons, settings):
        self.daemons, self.s3 = daemons, s3_client(settings)
        self.database = f"{settings['QUANTD_TEST_POSTGRES']}/postgres"
        environment = os.environ | settings
        environment["QUANTD_DATABASE_URL"] = self.database
        environment["QUANTD_QUEUE_URL"] = settings["QUANTD_TEST_NATS"]
        environment["QUANTD_STORE_URL"] = f"s3://{BUCKET}/faults"
        environment["QUANTD_LEASE"] = f"{LEASE_SECONDS}s"

        def process(name, port, *command):
            command = [BINARY, *command, "--device", "cpu", "--listen", f"127.0.0.1:{port}"]
            url = f"http://127.0.0.1:{port}/readyz"
            return Daemon(home / f"{name}.log", command, lambda: HTTP.open(url), env=environment)

        ports = free_ports(4)
        self.urls = itertools.cycle([f"http://127.0.0.1:{port}" for port in ports[:2]])
        self.replicas = [process(f"api{n}", ports[n], "serve", "--workers", "0") for n in (0, 1)]
        self.workers = [process(f"worker{n}", ports[2 + n], "worker") for n in (0, 1)]
        self.unexpected = []

    def call(self, route, body=None, method=None, **headers):
        """As a pipeline should call: again, on another replica, until it has an answer."""

        def once():
            request = urllib.request.Request(next(self.urls) + route, body, headers, method=method)
            try:
                return [HTTP.open(request, timeout=60).read()]
            except urllib.error.HTTPError as error:
                if error.code != 503:
                    self.unexpected.append((route, error.code, error.read()))
                raise

        return eventually(route, once, seconds=180)[0]

    def submit(self, name, file, scheme, stored):
        fields = {"name": name, "scheme": scheme, "cache": "false"}
        if stored:
            body, kind = json.dumps(fields | {"checkpoint_id": stored}).encode(), "application/json"
        else:
            body, kind = form(file, fields)
        headers = {"Content-Type": kind, "Idempotency-Key": name}
        return json.loads(self.call("/jobs", body, **headers))["id"]

    def busy_worker(self):
        """One that is in the middle of a job, and is left frozen there."""
        for worker in itertools.islice(itertools.cycle(self.workers), 20_000):
            worker.process.send_signal(signal.SIGSTOP)
            if "job started" in worker.log.read_text().splitlines()[-1]:
                return worker
            worker.process.send_signal(signal.SIGCONT)
            time.sleep(0.005)
        raise TimeoutError("no worker is busy")

    def sql(self, query):
        return subprocess.check_output(["psql", "-Atc", query, self.database], text=True).split()

    def blobs(self):
        pages = self.s3.get_paginator("list_objects_v2").paginate(
            Bucket=BUCKET, Prefix="faults/blobs/"
        )
        return {
            item["Key"].rsplit("/", 1)[1] for page in pages for item in page.get("Contents", [])
        }

    def unfinished_parts(self):
        uploads = self.s3.list_multipart_uploads(Bucket=BUCKET).get("Uploads", [])
        names = [{"Key": upload["Key"], "UploadId": upload["UploadId"]} for upload in uploads]
        return [
            p for name in names for p in self.s3.list_parts(Bucket=BUCKET, **name).get("Parts", [])
        ]


def form(file, fields):
    head = "--b0undary\r\nContent-Disposition: form-data; name="
    text = "".join(f'{head}"{key}"\r\n\r\n{value}\r\n' for key, value in fields.items())
    text += f'{head}"file"; filename="model.safetensors"\r\n\r\n'
    return text.encode() + file + b"\r\n--b0undary--\r\n", "multipart/form-data; boundary=b0undary"


@pytest.fixture
def cluster(tmp_path):
    with services() as (daemons, settings):
        cluster = Cluster(tmp_path, daemons, settings)
        started = []
        try:
            started.extend(daemon.start() for daemon in cluster.replicas + cluster.workers)
            yield cluster
        finally:
            for daemon in started:
                daemon.stop(signal.SIGKILL)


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

"""Two replicas and two workers on the services of `services.py`."""

import itertools
import json
import os
import signal
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import ExitStack

from support.harness import BINARY
from support.services import BUCKET, Daemon, eventually, free_ports, s3_client

LEASE_SECONDS = 4
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Cluster:
    def __init__(self, home, daemons, settings, flags=()):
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
        self.replicas = [
            process(f"api{n}", ports[n], "serve", "--workers", "0", *flags) for n in (0, 1)
        ]
        self.workers = [process(f"worker{n}", ports[2 + n], "worker") for n in (0, 1)]
        self.unexpected = []

    def __enter__(self):
        with ExitStack() as stack:
            for daemon in self.replicas + self.workers:
                stack.callback(daemon.start().stop, signal.SIGKILL)
            self.started = stack.pop_all()
        return self

    def __exit__(self, *_):
        self.started.close()

    def call(self, route, body=None, method=None, **headers):
        """Retries on the other replica until there is an answer, as a pipeline should."""

        def once():
            request = urllib.request.Request(next(self.urls) + route, body, headers, method=method)
            try:
                return [HTTP.open(request, timeout=60).read()]
            except urllib.error.HTTPError as error:
                if error.code != 503:
                    self.unexpected.append((route, error.code, error.read()))
                raise

        return eventually(route, once, seconds=180)[0]

    def submit(self, name, file, scheme, stored, **options):
        fields = {"name": name, "scheme": scheme, "cache": "false", **options}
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

    def unfinished_parts(self, prefix=""):
        uploads = self.s3.list_multipart_uploads(Bucket=BUCKET).get("Uploads", [])
        names = [{"Key": upload["Key"], "UploadId": upload["UploadId"]} for upload in uploads]
        names = [name for name in names if name["Key"].startswith(prefix)]
        return [
            p for name in names for p in self.s3.list_parts(Bucket=BUCKET, **name).get("Parts", [])
        ]


def form(file, fields):
    head = "--b0undary\r\nContent-Disposition: form-data; name="
    text = "".join(f'{head}"{key}"\r\n\r\n{value}\r\n' for key, value in fields.items())
    text += f'{head}"file"; filename="model.safetensors"\r\n\r\n'
    return text.encode() + file + b"\r\n--b0undary--\r\n", "multipart/form-data; boundary=b0undary"

"""PostgreSQL, NATS and SeaweedFS on free loopback ports, for the cluster's tests.

Usage: python tests/python/support/services.py COMMAND...

It runs the command with variables that point at them. Their programs have to be on the PATH.
With QUANTD_TEST_PGBOUNCER set, PostgreSQL is reached through PgBouncer.
"""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import boto3
from botocore.config import Config

BUCKET = "quantd"


def free_ports(count):
    """Below the range from which the kernel gives ports to clients, so they stay free."""
    ports = set()
    while len(ports) < count:
        port = 10_000 + secrets.randbelow(20_000)
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) != 0:
                ports.add(port)
    return list(ports)


def eventually(what, probe, seconds=120):
    deadline, last = time.monotonic() + seconds, None
    while time.monotonic() < deadline:
        try:
            if last := probe():
                return last
        except Exception as error:
            last = error
        time.sleep(0.2)
    raise TimeoutError(f"gave up waiting for {what}: {last!r}")


class Daemon:
    """A process that can be stopped and started again."""

    def __init__(self, log, command, probe, stop_signal=signal.SIGTERM, **options):
        self.log, self.command, self.probe = log, [str(part) for part in command], probe
        self.stop_signal, self.options = stop_signal, options

    def start(self):
        with self.log.open("a") as sink:
            self.process = subprocess.Popen(self.command, stdout=sink, stderr=sink, **self.options)
        try:
            eventually(self.log.stem, self.probe)
        except TimeoutError as error:
            self.stop(signal.SIGKILL)
            raise TimeoutError(f"{error}\n{self.log.read_text()[-3000:]}") from None
        return self

    def stop(self, how=None):
        self.process.send_signal(how or self.stop_signal)
        self.process.wait()


def postgres(home, port):
    user = "postgres" if os.geteuid() == 0 else None
    data = home / "postgres"
    data.mkdir()
    if user:
        shutil.chown(data, user)
    initdb = ["initdb", "--auth=trust", "--username=quantd", "--encoding=UTF8", "--no-sync", data]
    subprocess.run(initdb, user=user, cwd=home, check=True, stdout=subprocess.DEVNULL)
    command = ["postgres", "-D", data, "-h", "127.0.0.1", "-p", port, "-k", "", "-N", 300]
    ready = ["pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port), "-U", "quantd"]
    return Daemon(
        home / "postgres.log",
        command,
        lambda: subprocess.call(ready) == 0,
        signal.SIGINT,
        user=user,
        cwd=home,
    )


def pgbouncer(home, port, postgres_port):
    settings = {
        "listen_addr": "127.0.0.1",
        "listen_port": port,
        "unix_socket_dir": "",
        "auth_type": "any",
        "pool_mode": "session",
        "default_pool_size": 100,
        "max_client_conn": 1000,
        "server_idle_timeout": 2,
        "ignore_startup_parameters": "extra_float_digits",
    }
    lines = ["[databases]", f"* = host=127.0.0.1 port={postgres_port} user=quantd", "[pgbouncer]"]
    lines += [f"{key} = {value}" for key, value in settings.items()]
    (home / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
    return Daemon(
        home / "pgbouncer.log",
        ["pgbouncer", home / "pgbouncer.ini"],
        lambda: socket.create_connection(("127.0.0.1", port)),
        user="postgres" if os.geteuid() == 0 else None,
        cwd=home,
    )


def nats(home, port, password):
    command = ["nats-server", "-js", "-sd", home / "nats", "-a", "127.0.0.1", "-p", port]

    def answers():
        with socket.create_connection(("127.0.0.1", port)) as connection:
            return connection.recv(4) == b"INFO"

    return Daemon(home / "nats.log", [*command, "--user", "quantd", "--pass", password], answers)


def seaweedfs(home, ports, settings):
    names = [
        f"-{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    (home / "s3").mkdir()
    command = ["weed", "server", "-s3", f"-dir={home}/s3", "-ip=127.0.0.1", "-s3.port.iceberg=0"]
    command += ["-volume.max=100", "-master.volumeSizeLimitMB=1024", "-volume.preStopSeconds=0"]
    command += ["-master.telemetry=false", "-master.electionTimeout=1s", "-master.raftHashicorp"]
    command += [f"{name}={port}" for name, port in zip(names, ports, strict=True)]
    client = s3_client(settings)

    def stores():
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket=BUCKET)
        return client.put_object(Bucket=BUCKET, Key="probe", Body=bytes(4096))

    return Daemon(home / "s3.log", command, stores, env=os.environ | settings, cwd=home)


def s3_client(settings):
    return boto3.client(
        "s3",
        endpoint_url=settings["AWS_ENDPOINT_URL"],
        aws_access_key_id=settings["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=settings["AWS_SECRET_ACCESS_KEY"],
        region_name="us-east-1",
        config=Config(retries={"max_attempts": 0}, read_timeout=10),
    )


@contextmanager
def services():
    """Yields the daemons by name, and the variables that point at them."""
    postgres_port, pooler_port, nats_port, *s3_ports = free_ports(11)
    password, is_pooled = secrets.token_hex(8), "QUANTD_TEST_PGBOUNCER" in os.environ
    database_port = pooler_port if is_pooled else postgres_port
    settings = {
        "QUANTD_TEST_POSTGRES": f"postgres://quantd@127.0.0.1:{database_port}",
        "QUANTD_TEST_NATS": f"nats://quantd:{password}@127.0.0.1:{nats_port}",
        "QUANTD_TEST_BUCKET": BUCKET,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3_ports[0]}",
        "AWS_ACCESS_KEY_ID": "quantd",
        "AWS_SECRET_ACCESS_KEY": password,
    }
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        home.chmod(0o755)
        daemons = {
            "postgres": postgres(home, postgres_port),
            "nats": nats(home, nats_port, password),
            "s3": seaweedfs(home, s3_ports, settings),
        }
        if is_pooled:
            daemons["pgbouncer"] = pgbouncer(home, pooler_port, postgres_port)
        for name, daemon in daemons.items():
            stack.callback(daemon.start().stop, signal.SIGKILL if name == "s3" else None)
        yield daemons, settings


if __name__ == "__main__":
    with services() as (_, variables):
        status = subprocess.call(sys.argv[1:], env=os.environ | variables)
    sys.exit(status)

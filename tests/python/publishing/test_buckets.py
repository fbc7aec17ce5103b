"""Publishing to a real S3 store through a proxy that refuses, fails or counts some requests."""

import http.client
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.harness import file_fields, serve
from support.hub_stand_in import sha256
from support.services import BUCKET, eventually, s3_client, services

DENIED = 403, b"<Error><Code>AccessDenied</Code></Error>"
# This is no error that the store's client tries again, so it ends an attempt at once.
FAILED = 400, b"<Error><Code>OperationAborted</Code></Error>"
OTHER_REGION = [
    (301, b"<Error><Code>PermanentRedirect</Code></Error>"),
    (400, b"<Error><Code>AuthorizationHeaderMalformed</Code></Error>"),
]


class Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {}
        if refusal := self.server.refuse(self.command, self.path):
            status, content = refusal
        else:
            self.server.sent[urlsplit(self.path).path.rpartition("/")[2]] += len(body)
            store = http.client.HTTPConnection(self.server.store)
            store.request(self.command, self.path, body, dict(self.headers))
            answer = store.getresponse()
            status, content, headers = answer.status, answer.read(), dict(answer.headers)
        headers.pop("Transfer-Encoding", None)
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = respond


@pytest.fixture(scope="module")
def settings():
    with services() as (_, variables):
        yield variables


class Place:
    def __init__(self, server, proxy, s3, folder):
        self.server, self.proxy, self.s3, self.folder = server, proxy, s3, folder
        self.prefix, self.url = f"{folder.name}/", f"s3://{BUCKET}/{folder.name}"

    def submit(self, rows, wait=120):
        model = self.folder / f"model{rows}"
        model.mkdir(exist_ok=True)
        (model / "config.json").write_text(json.dumps({"rows": rows}))
        save_file({"w": np.ones((rows, 4096), np.float32)}, model / "model.safetensors")
        options = [f"-Fdestination={self.url}", "-Foverwrite=true", "-Fscheme=f32"]
        return self.server.call(f"/jobs?wait={wait}", *options, *file_fields(model))

    def open_uploads(self):
        listed = self.s3.list_multipart_uploads(Bucket=BUCKET).get("Uploads", [])
        return [upload for upload in listed if upload["Key"].startswith(self.prefix)]

    def assert_holds(self, job):
        for file in job["files"]:
            found = self.s3.get_object(Bucket=BUCKET, Key=self.prefix + file["path"])["Body"]
            assert sha256(found.read()) == file["sha256"]
        eventually("no upload to be open", lambda: not self.open_uploads(), seconds=30)


@pytest.fixture
def place(settings, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        proxy.store, proxy.sent = urlsplit(settings["AWS_ENDPOINT_URL"]).netloc, Counter()
        proxy.refuse = lambda *_: None
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        endpoint = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_port}"}
        for name, value in (settings | endpoint).items():
            monkeypatch.setenv(name, value)
        roots = ["--destination-root", f"s3://{BUCKET}", "--source-root", f"s3://{BUCKET}"]
        with serve(*roots) as server:
            yield Place(server, proxy, s3_client(settings), tmp_path)
        proxy.shutdown()


def outcome(job):
    return tuple(job["publications"][0][key] for key in ("state", "attempts"))


@pytest.mark.parametrize("denied", ["/", "/config.json"], ids=["all", "one"])
def test_a_key_that_may_not_put_leaves_the_old_model(place, denied):
    old = place.submit(8)
    is_put = lambda method, path: method in ("PUT", "POST") and denied in path  # noqa: E731
    place.proxy.refuse = lambda method, path: is_put(method, path) and DENIED
    job = place.submit(16)
    assert outcome(job) == ("failed", 1)
    assert "refuses the credentials" in job["publications"][0]["error"]
    place.assert_holds(old)


@pytest.mark.parametrize("answer", OTHER_REGION, ids=["redirect", "signature"])
def test_a_bucket_in_another_region_is_named_at_once(place, answer):
    place.proxy.refuse = lambda *_: answer
    job = place.submit(8)
    assert outcome(job) == ("failed", 1)
    assert "another region" in job["publications"][0]["error"]
    with pytest.raises(RuntimeError, match="another region"):
        place.server.call("/jobs", "-d", json.dumps({"source": place.url}))


@pytest.mark.parametrize("is_lost", [False, True], ids=["kept", "lost"])
def test_a_new_attempt_sends_only_the_last_part_of_a_file_that_the_store_still_has(place, is_lost):
    failures = [FAILED]

    def fail_once(method, path):
        if not (method == "POST" and "/config.json" in path and failures):
            return None
        for upload in place.open_uploads() if is_lost else []:
            place.s3.abort_multipart_upload(
                Bucket=BUCKET, Key=upload["Key"], UploadId=upload["UploadId"]
            )
        return failures.pop()

    place.proxy.refuse = fail_once
    job = place.submit(3 * 1024 + 8)
    assert outcome(job) == ("published", 2)
    place.assert_holds(job)
    times = place.proxy.sent["model.safetensors"] / job["files"][0]["bytes"]
    assert times == pytest.approx(2 if is_lost else 1, abs=0.01)


def test_cancelling_between_attempts_removes_what_was_staged(place):
    old = place.submit(8)
    place.proxy.refuse = lambda method, path: "/config.json" in path and FAILED
    route = f"/jobs/{place.submit(16, wait=0)['id']}"
    eventually("a failure", lambda: place.server.call(route)["publications"][0]["error"])
    assert place.open_uploads()
    place.server.call(f"{route}/cancel", "-X", "POST")
    assert outcome(place.server.call(f"{route}?wait=60"))[0] == "skipped"
    place.assert_holds(old)

"""A Hugging Face Hub on loopback: enough of it for huggingface_hub to upload and download.

Large files go to a second port, as the Hub's go to another host.
"""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_writer"
LFS_BYTES = 50_000
CHUNK_BYTES = 200_000
REPO = r"([\w.-]+/[\w.-]+?)"


def sha256(content):
    return hashlib.sha256(content).hexdigest()


class RefusalError(Exception):
    """Has a status, a message or else a whole body, and perhaps headers."""


class Hub:
    def __init__(self):
        # By repository: each commit's id and files.
        self.commits, self.private = {}, set()
        self.objects, self.parts, self.chunk_bytes = {}, {}, CHUNK_BYTES
        # Called with each request's method and path, before it and after it.
        self.before = self.after = lambda method, path: None

    def files(self, repo):
        return self.head(repo)[1]

    def head(self, repo):
        if repo not in self.commits:
            raise RefusalError(404, "Repository not found")
        return self.commits[repo][-1]

    def add_commit(self, repo, files):
        commits = self.commits.setdefault(repo, [])
        commits.append((sha256(f"{repo}{len(commits)}".encode())[:40], files))
        return commits[-1][0]

    def create(self, body):
        request = json.loads(body)
        repo = f"{request['organization']}/{request['name']}"
        if repo in self.commits:
            raise RefusalError(409, "You already created this model repo")
        self.add_commit(repo, {".gitattributes": b"*.gguf filter=lfs\n"})
        if request.get("private") or request.get("visibility") == "private":
            self.private.add(repo)
        return {"url": f"{self.url}/{repo}"}

    def info(self, _body, repo):
        commit, files = self.head(repo)
        siblings = [{"rfilename": path, "size": len(content)} for path, content in files.items()]
        return {"id": repo, "sha": commit, "siblings": siblings}

    def tree(self, _body, repo):
        files = self.files(repo).items()
        return [
            {"type": "file", "path": path, "size": len(content), "oid": sha256(content)[:40]}
            for path, content in files
        ]

    def resolve(self, _body, repo, path):
        commit, files = self.head(repo)
        if path not in files:
            raise RefusalError(404, "Entry not found")
        return files[path], {"ETag": f'"{sha256(files[path])}"', "X-Repo-Commit": commit}

    def preupload(self, body, _repo):
        def mode(file):
            assert len(base64.b64decode(file["sample"])) == min(512, file["size"])
            kind = "lfs" if file["size"] > LFS_BYTES else "regular"
            return {"path": file["path"], "uploadMode": kind, "shouldIgnore": False}

        return {"files": [mode(file) for file in json.loads(body)["files"]]}

    def batch(self, body, _repo):
        def answer(oid, size):
            if oid in self.objects:
                return {"oid": oid, "size": size}
            upload = {"href": f"{self.storage}/object/{oid}"}
            if size > self.chunk_bytes:
                numbers = range(1, 1 - (-size // self.chunk_bytes))
                urls = {f"{n:05}": f"{self.storage}/part/{oid}/{n}" for n in numbers}
                header = {"chunk_size": str(self.chunk_bytes), **urls}
                upload = {"href": f"{self.url}/complete/{oid}", "header": header}
            actions = {"upload": upload, "verify": {"href": f"{self.url}/verify"}}
            return {"oid": oid, "size": size, "actions": actions}

        request = json.loads(body)
        assert (request["operation"], request["hash_algo"]) == ("upload", "sha256")
        return {"transfer": "basic", "objects": [answer(**each) for each in request["objects"]]}

    def put_object(self, body, oid):
        assert sha256(body) == oid
        self.objects[oid] = body
        return {}

    def put_part(self, body, oid, number):
        self.parts[oid, int(number)] = body
        return b"", {"ETag": f'"{sha256(body)}"'}

    def complete(self, body, oid):
        listed = json.loads(body)["parts"]
        parts = [self.parts[oid, part["partNumber"]] for part in listed]
        assert [part["etag"] for part in listed] == [f'"{sha256(part)}"' for part in parts]
        return self.put_object(b"".join(parts), oid)

    def verify(self, body):
        request = json.loads(body)
        assert len(self.objects[request["oid"]]) == request["size"]
        return {}

    def commit(self, body, repo):
        header, *changes = (json.loads(line) for line in body.splitlines())
        parent, files = self.head(repo)
        assert header["key"] == "header"
        assert header["value"]["summary"]
        if header["value"].get("parentCommit", parent) != parent:
            raise RefusalError(412, "A commit has happened since")
        files = dict(files)
        for change in changes:
            value = change["value"]
            if change["key"] == "deletedFile":
                del files[value["path"]]
            elif change["key"] == "lfsFile":
                files[value["path"]] = self.objects[value["oid"]]
            else:
                assert (change["key"], value["encoding"]) == ("file", "base64")
                files[value["path"]] = base64.b64decode(value["content"])
        commit = self.add_commit(repo, files)
        return {"commitOid": commit, "commitUrl": f"{self.url}/{repo}/commit/{commit}"}

    def answer(self, method, path, authorization, body):
        """The third column says whether a route wants the token. Storage must not be shown it."""
        for verb, pattern, wants_token, handle in [
            ("POST", "/api/repos/create", True, self.create),
            ("POST", "/api/validate-yaml", True, lambda _: {}),
            ("GET", f"/api/models/{REPO}(?:/revision/\\w+)?", True, self.info),
            ("GET", f"/api/models/{REPO}/tree/\\w+", True, self.tree),
            ("GET", f"/{REPO}/resolve/\\w+/(.+)", True, self.resolve),
            ("POST", f"/api/models/{REPO}/preupload/main", True, self.preupload),
            ("POST", f"/{REPO}.git/info/lfs/objects/batch", True, self.batch),
            ("PUT", "/object/(\\w+)", False, self.put_object),
            ("PUT", "/part/(\\w+)/(\\d+)", False, self.put_part),
            ("POST", "/complete/(\\w+)", False, self.complete),
            ("POST", "/verify", True, self.verify),
            ("POST", f"/api/models/{REPO}/commit/main", True, self.commit),
        ]:
            if verb == method.replace("HEAD", "GET") and (found := re.fullmatch(pattern, path)):
                if authorization != (f"Bearer {TOKEN}" if wants_token else None):
                    raise RefusalError(401, "Invalid credentials in Authorization header")
                self.before(method, path)
                answer = handle(body, *found.groups())
                self.after(method, path)
                return answer
        raise RefusalError(404, f"No route {path}")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, hub, status = unquote(urlsplit(self.path).path), self.server.hub, 200
        try:
            answer = hub.answer(self.command, path, self.headers["Authorization"], body)
        except RefusalError as refusal:
            status, content, *headers = refusal.args
            if isinstance(content, str):
                content = json.dumps({"error": content, "url": hub.url}).encode()
            answer = content, dict(*headers)
        content, headers = (
            answer if isinstance(answer, tuple) else (json.dumps(answer).encode(), {})
        )
        if status == 200 and (
            wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        ):
            start, end = int(wanted[1]), min(int(wanted[2] or len(content)) + 1, len(content))
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
            status, content = 206, content[start:end]
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *_):
        pass


@contextmanager
def listening(stand_in):
    """Yields the URL at which `stand_in.answer` gets the requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub = stand_in
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def serve_hub():
    hub = Hub()
    with listening(hub) as hub.url, listening(hub) as hub.storage:
        yield hub

"""A small client: send a model, wait for its job, and fetch the result."""

import hashlib
import json
import os
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import httpx

from quantd.files import Location

# The server holds each request for so many seconds, unless the job ends sooner.
POLL_SECONDS = 30
FINAL_STATES = ("succeeded", "failed", "cancelled")


class QuantdError(Exception):
    """A refused request, or a job that did not succeed. `code` is the API's."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"{code}: {message}")
        self.code = code


@dataclass(frozen=True)
class Job:
    id: str
    state: str
    warnings: list[str]
    fields: dict[str, Any]
    """The whole job, as the API describes it."""

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        warnings = [warning["message"] for warning in fields.get("warnings", [])]
        return cls(fields["id"], fields["state"], warnings, fields)


def checked(response: httpx.Response) -> httpx.Response:
    if response.is_error and "problem+json" in response.headers.get("content-type", ""):
        problem = json.loads(response.read())
        raise QuantdError(problem["code"], problem["detail"])
    return response.raise_for_status()


def unused(folder: Location) -> Path:
    """A result must neither replace the original nor mix with the shards of an earlier one."""
    path = Path(folder).resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} exists; remove it, or choose another folder")
    return path


def is_settled(job: Job) -> bool:
    """Whether the job has ended, and any publishing too."""
    publications = job.fields.get("publications", [])
    return job.state in FINAL_STATES and all(each["finished_at"] for each in publications)


class Client:
    """By default, QUANTD_SERVER and QUANTD_API_KEY say where the server is and who is asking."""

    def __init__(self, url: str | None = None, api_key: str | None = None) -> None:
        api_key = api_key or os.environ.get("QUANTD_API_KEY")
        self._http = httpx.Client(
            base_url=url or os.environ.get("QUANTD_SERVER", "http://127.0.0.1:8080"),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(600, connect=10),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def submit(self, model: Location, **options: Any) -> Job:
        """Sends a file, an archive or the files at the top of a folder, with the API's options.

        Unless they say otherwise, the result is one that this package loads.
        """
        path = Path(model)
        paths = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
        if "format" not in options:
            options.setdefault("runtime", "pytorch")
        fields = {
            key: each if isinstance(each, str) else json.dumps(each)
            for key, each in options.items()
        }
        with ExitStack() as stack:
            files = [("file", (path.name, stack.enter_context(path.open("rb")))) for path in paths]
            return Job.of(checked(self._http.post("/jobs", data=fields, files=files)).json())

    def wait(self, job: Job) -> Job:
        """The job once it has succeeded within its `limits`. Otherwise this raises the reason."""
        while not is_settled(job):
            answer = self._http.get(f"/jobs/{job.id}", params={"wait": POLL_SECONDS})
            job = Job.of(checked(answer).json())
        checked(self._http.get(f"/jobs/{job.id}/verdict"))
        return job

    def download(self, job: Job, folder: Location) -> Path:
        """Waits for the job. The folder, new or empty, gets no file until all are whole."""
        root, job = unused(folder), self.wait(job)
        root.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root if root.exists() else root.parent) as draft:
            for file in job.fields["files"]:
                self._fetch(job, file, Path(draft))
            root.mkdir(exist_ok=True)
            for entry in Path(draft).iterdir():
                entry.rename(root / entry.name)
        return root

    def _fetch(self, job: Job, file: dict[str, Any], folder: Path) -> None:
        target, digest = (folder / file["path"]).resolve(), hashlib.sha256()
        if not target.is_relative_to(folder):
            raise QuantdError("invalid_path", f"{file['path']} lies outside the result")
        target.parent.mkdir(parents=True, exist_ok=True)
        route = f"/jobs/{job.id}/files/{quote(file['path'])}"
        with self._http.stream("GET", route) as response, target.open("wb") as sink:
            for chunk in checked(response).iter_bytes():
                digest.update(chunk)
                sink.write(chunk)
        if digest.hexdigest() != file["sha256"]:
            raise QuantdError("digest_mismatch", f"{file['path']} was damaged on the way")

    def quantize(self, model: Location, folder: Location, **options: Any) -> Job:
        """Submits a job, waits for it and saves its result in a new or empty folder."""
        unused(folder)
        job = self.wait(self.submit(model, **options))
        self.download(job, folder)
        return job

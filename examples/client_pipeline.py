"""Quantizes a model through a generated client, and saves the result only if it is good enough.

    pip install openapi-python-client
    openapi-python-client generate --path openapi/openapi.json --output-path client
    pip install ./client
    python examples/client_pipeline.py MODEL_FOLDER OUTPUT_FOLDER

QUANTD_SERVER and QUANTD_API_KEY say where the server is and who is asking.
"""

import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import httpx
from quantd_client import AuthenticatedClient, models
from quantd_client.api.checkpoints import complete_checkpoint, create_checkpoint, upload_file
from quantd_client.api.jobs import download_job_file, get_job, get_report, get_verdict, submit_job
from quantd_client.types import File

MIN_SQNR_DB = 30

Expected = TypeVar("Expected")


def expect(kind: type[Expected], answer: object) -> Expected:
    """The client returns a problem where it might have raised one."""
    if not isinstance(answer, kind):
        sys.exit(answer.detail if isinstance(answer, models.Problem) else repr(answer))
    return answer


def files_in(folder: Path) -> Iterator[Path]:
    """Subfolders hold parts of some models. Hidden entries, such as `.git` and `.env`, never do."""
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
        if path.is_file():
            yield path
        elif path.is_dir() and not folder.resolve().is_relative_to(path.resolve()):
            yield from files_in(path)


def upload(client: AuthenticatedClient, folder: Path) -> str:
    request = models.CheckpointRequest(name=folder.name)
    checkpoint = expect(models.Checkpoint, create_checkpoint.sync(client=client, body=request))
    for path in files_in(folder):
        name = path.relative_to(folder).as_posix()
        with path.open("rb") as content:
            sent = upload_file.sync(checkpoint.id, name, client=client, body=File(content))
        expect(models.UploadedPart, sent)
    complete = complete_checkpoint.sync(checkpoint.id, client=client, body=models.CompleteRequest())
    return str(expect(models.Checkpoint, complete).id)


def quantize(client: AuthenticatedClient, checkpoint_id: str) -> models.Job:
    request = models.JobRequest(
        checkpoint_id=checkpoint_id,
        scheme=models.Scheme.INT8,
        limits=models.Limits(min_sqnr_db=MIN_SQNR_DB),
    )
    job = expect(models.Job, submit_job.sync(client=client, body=request))
    while job.state in (models.State.QUEUED, models.State.RUNNING):
        job = expect(models.Job, get_job.sync(job.id, client=client, wait=30))
    expect(models.Verdict, get_verdict.sync(job.id, client=client))
    return job


def main(model: Path, output: Path) -> None:
    client = AuthenticatedClient(
        os.environ.get("QUANTD_SERVER", "http://127.0.0.1:8080"),
        token=os.environ.get("QUANTD_API_KEY", "none"),
        timeout=httpx.Timeout(600),
    )
    job = quantize(client, upload(client, model))
    summary = expect(models.Report, get_report.sync(job.id, client=client)).summary
    print(f"{summary.original_bytes} -> {summary.output_bytes} bytes, {summary.sqnr_db} dB")
    for file in job.files:
        content = expect(
            File, download_job_file.sync(job.id, file.path, client=client)
        ).payload.read()
        if hashlib.sha256(content).hexdigest() != file.sha256:
            sys.exit(f"{file.path} does not match its SHA-256 digest")
        (output / file.path).parent.mkdir(parents=True, exist_ok=True)
        (output / file.path).write_bytes(content)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))

"""Saves the files of results, and checks each against its digest."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import httpx

from quantd.answers import Batch, Job, QuantdError, raise_for_problem
from quantd.paths import Location


def require_empty_folder(folder: Location) -> Path:
    """Resolves the path. A result must neither replace the original nor mix with older shards."""
    path = Path(folder).resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} exists; remove it, or choose another folder")
    return path


@contextmanager
def staging_folder(root: Path) -> Iterator[Path]:
    """Yields a temporary folder, whose entries move to `root` unless the block raises."""
    root.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root if root.exists() else root.parent) as staging:
        yield Path(staging)
        root.mkdir(exist_ok=True)
        for entry in Path(staging).iterdir():
            entry.rename(root / entry.name)


def subfolders(batch: Batch) -> list[str]:
    """Names each job's folder by its scheme, and adds its number from 1 if the scheme repeats."""
    schemes = [job.fields["options"]["scheme"] for job in batch.jobs]
    return [
        scheme if schemes.count(scheme) == 1 else f"{scheme}-{number}"
        for number, scheme in enumerate(schemes, 1)
    ]


def fetch(http: httpx.Client, job: Job, staging: Path, subfolder: str = "") -> None:
    for file in job.fields["files"]:
        target = (staging / subfolder / file["path"]).resolve()
        if not target.is_relative_to(staging):
            raise QuantdError("invalid_path", f"{file['path']} lies outside the result")
        target.parent.mkdir(parents=True, exist_ok=True)
        digest = hashlib.sha256()
        route = f"{job.route}/files/{quote(file['path'])}"
        with http.stream("GET", route) as response, target.open("wb") as sink:
            for chunk in raise_for_problem(response).iter_bytes():
                digest.update(chunk)
                sink.write(chunk)
        if digest.hexdigest() != file["sha256"]:
            raise QuantdError(
                "digest_mismatch", f"{file['path']} does not match its SHA-256 digest"
            )

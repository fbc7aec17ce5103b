"""What the server answers: jobs, batches and problems."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import httpx

FINAL_STATES = ("succeeded", "failed", "cancelled")


class QuantdError(Exception):
    """A refused request, or a job that did not succeed. `code` is the API's error code."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"{code}: {message}")
        self.code = code


def raise_for_problem(response: httpx.Response) -> httpx.Response:
    if response.is_error and "problem+json" in response.headers.get("content-type", ""):
        problem = json.loads(response.read())
        raise QuantdError(problem["code"], problem["detail"])
    return response.raise_for_status()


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

    @property
    def route(self) -> str:
        return f"/jobs/{self.id}"

    @property
    def is_settled(self) -> bool:
        """Whether the job has ended, and any publishing too."""
        publications = self.fields.get("publications", [])
        return self.state in FINAL_STATES and all(each["finished_at"] for each in publications)


@dataclass(frozen=True)
class Batch:
    id: str
    state: str
    jobs: list[Job]
    fields: dict[str, Any]
    """The whole batch, as the API describes it."""

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        return cls(fields["id"], fields["state"], [Job.of(job) for job in fields["jobs"]], fields)

    @property
    def route(self) -> str:
        return f"/batches/{self.id}"

    @property
    def is_settled(self) -> bool:
        """Whether all the jobs have settled, and the batch has its verdict."""
        has_ended = self.state in FINAL_STATES and self.fields.get("passed") is not None
        return has_ended and all(job.is_settled for job in self.jobs)


@dataclass(frozen=True)
class Result:
    """A saved ONNX model, whose job succeeded within its `limits`."""

    path: Path
    job: Job
    report: dict[str, Any]
    verdict: dict[str, Any]

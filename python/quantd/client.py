"""A small client: send a model, wait for its jobs, and fetch the results."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, overload

import httpx

from quantd.answers import Batch, Job, QuantdError, Result, raise_for_problem
from quantd.downloads import fetch, require_empty_folder, staging_folder, subfolders
from quantd.multipart import Form
from quantd.paths import Location
from quantd.request import Options, batch_form, job_form, plan_form

# The server holds each request for this many seconds, unless the job ends sooner.
POLL_SECONDS = 30
EXPORT_SETTINGS = ("run", "dynamic_axes", "vec_normalize")

Work = TypeVar("Work", Job, Batch)
Rendering = Literal["text", "markdown", "csv", "html"]


class Client:
    """A connection to a server. The arguments default to QUANTD_SERVER and QUANTD_API_KEY."""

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

    def quantize(self, model: Location | None, folder: Location, **options: Any) -> Job:
        """Submits a job, waits for it and saves its result in a new or empty folder."""
        require_empty_folder(folder)
        job = self.wait(self.submit(model, **options))
        self.download(job, folder)
        return job

    def submit(self, model: Location | None = None, **options: Any) -> Job:
        """Queues a job on a file, an archive, a folder or a source, with the API's options.

        Unless they say otherwise, the result is one that this package loads, or ONNX for an ONNX
        model. With `source` or `checkpoint_id` among them, there is no `model`.
        """
        return Job.of(self._post("/jobs", job_form(model, options)))

    def quantize_module(self, model: Any, folder: Location, inputs: Any, **options: Any) -> Result:
        """Does `submit_module`, waits, and saves `model.onnx` in a new or empty folder."""
        require_empty_folder(folder)
        job = self.wait(self.submit_module(model, inputs, **options))
        path = self.download(job, folder) / "model.onnx"
        return Result(path, job, self.report(job), self._verdict(job))

    def submit_module(self, model: Any, inputs: Any, **options: Any) -> Job:
        """Exports a PyTorch module or a Stable-Baselines3 agent, and queues a job on the export.

        The job calibrates and evaluates on `inputs`. The options are the API's, and the keyword
        arguments of `export_onnx`.
        """
        from quantd.exports import SAMPLES_FILE, export_onnx

        if "samples" in options:
            raise ValueError("the inputs are the job's samples; leave `samples` out")
        settings = {key: options.pop(key) for key in EXPORT_SETTINGS if key in options}
        with tempfile.TemporaryDirectory() as scratch:
            exported = export_onnx(model, Path(scratch, "model"), inputs, **settings).parent
            samples = (exported / SAMPLES_FILE).rename(Path(scratch, SAMPLES_FILE))
            return self.submit(exported, samples=samples, **options)

    def submit_batch(
        self, model: Location | None = None, *, jobs: Sequence[Options], **options: Any
    ) -> Batch:
        """Queues a job for each set of options in `jobs`. The other options hold for all."""
        return Batch.of(self._post("/batches", batch_form(model, jobs, options)))

    def plan(self, model: Location | None = None, **options: Any) -> dict[str, Any]:
        """Returns what `submit` would do with the same arguments."""
        return self._post("/plans", plan_form(model, options))

    def refresh(self, work: Work) -> Work:
        """Fetches the current state of a job or a batch."""
        return work.of(raise_for_problem(self._http.get(work.route)).json())

    def wait(self, work: Work) -> Work:
        """Waits for a job or a batch, and raises unless it succeeded within its `limits`."""
        work = self._wait_until_ended(work)
        if isinstance(work, Job):
            self._verdict(work)
        elif not work.fields["passed"]:
            for job in work.jobs:
                self.wait(job)
            raise QuantdError("job_failed", f"batch {work.id} did not pass; it is {work.state}")
        return work

    def download(self, work: Job | Batch, folder: Location) -> Path:
        """Waits, and saves a job's result, or each result of a batch in a subfolder.

        The folder must be new or empty. It gets no file until every file has been verified.
        """
        root = require_empty_folder(folder)
        if isinstance(work, Job):
            results = {"": self.wait(work)}
        else:
            batch = self.wait(work)
            results = dict(zip(subfolders(batch), batch.jobs, strict=True))
        with staging_folder(root) as staging:
            for subfolder, job in results.items():
                fetch(self._http, job, staging, subfolder)
        return root

    @overload
    def report(self, work: Job | Batch, format: Literal["json"] = "json") -> dict[str, Any]: ...

    @overload
    def report(self, work: Job | Batch, format: Rendering) -> str: ...

    def report(self, work: Job | Batch, format: str = "json") -> Any:
        """Waits, and gives a job's report or a batch's comparison, even if a limit was missed."""
        if isinstance(work, Job):
            route = f"{self._wait_until_ended(work).route}/report"
        else:
            route = f"/comparisons/{self._wait_until_ended(work).id}"
        answer = raise_for_problem(self._http.get(route, params={"format": format}))
        return answer.json() if format.lower() == "json" else answer.text

    def cancel(self, work: Work) -> Work:
        """Stops a job, or those jobs of a batch that have not finished."""
        return work.of(raise_for_problem(self._http.post(f"{work.route}/cancel")).json())

    def delete(self, work: Job | Batch) -> None:
        """Removes a finished job or batch from the server, with its upload and its results."""
        raise_for_problem(self._http.delete(work.route))

    def _verdict(self, job: Job) -> dict[str, Any]:
        return dict(raise_for_problem(self._http.get(f"{job.route}/verdict")).json())

    def _wait_until_ended(self, work: Work) -> Work:
        while not work.is_settled:
            answer = self._http.get(work.route, params={"wait": POLL_SECONDS})
            work = work.of(raise_for_problem(answer).json())
        return work

    def _post(self, route: str, form: Form) -> dict[str, Any]:
        # The files go with the request, so the server drops them with a refused or deleted job.
        answer = self._http.post(route, content=form, headers=form.headers)
        return dict(raise_for_problem(answer).json())

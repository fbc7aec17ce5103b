"""Code that generators make from the OpenAPI document, against the real server."""

import hashlib
import importlib
import os
import pkgutil
import subprocess
import sys

import pytest

from support.harness import ROOT, serve

DOCUMENT = ROOT / "openapi/openapi.json"


def generate(language, folder, *flags):
    command = ["openapi-generator-cli", "generate", "-i", DOCUMENT, "-g", language, "-o", folder]
    subprocess.run([*command, *flags], check=True, stdout=subprocess.DEVNULL)


@pytest.fixture(scope="module")
def python_client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated") / "client"
    command = ["openapi-python-client", "generate", "--fail-on-warning", "--path", DOCUMENT]
    subprocess.run([*command, "--output-path", folder], check=True)
    return folder


def test_openapi_python_client_imports_whole_and_sends_a_form(
    python_client, server, small_model, monkeypatch
):
    monkeypatch.syspath_prepend(python_client)
    package = importlib.import_module("quantd_client")
    for module in pkgutil.walk_packages(package.__path__, "quantd_client."):
        importlib.import_module(module.name)
    path = small_model / "model.safetensors"
    form = package.models.JobForm(
        file=[package.types.File(path.read_bytes(), path.name)],
        scheme=package.models.Scheme.INT4,
        symmetric=False,
    )
    job = package.api.jobs.submit_job.sync(client=package.Client(server.url), body=form, wait=60)
    assert (
        job.files[0].sha256
        == server.run(path, scheme="int4", symmetric=False)["files"][0]["sha256"]
    )


def test_openapi_python_client_publishes_a_batch(python_client, small_model, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(python_client)
    models = importlib.import_module("quantd_client.models")
    submit = importlib.import_module("quantd_client.api.batches.submit_batch")
    with serve("--destination-root", str(tmp_path)) as server:
        request = models.BatchRequest(
            checkpoint_id=server.upload(small_model),
            jobs=[models.BatchJob(scheme=models.Scheme.INT4), models.BatchJob()],
            destination=f"{tmp_path}/out",
        )
        client = importlib.import_module("quantd_client").Client(server.url)
        batch = submit.sync(client=client, body=request, wait=60)
    assert [row.scheme for row in batch.comparison.rows] == ["int4", "int8"]
    assert batch.jobs[0].publications[0].state == models.PublicationState.PUBLISHED
    assert (tmp_path / "out/int4/read me.txt").read_text() == "notes"


def test_the_example_pipeline_runs_on_openapi_python_client(
    python_client, keyed, small_model, tmp_path
):
    server, key = keyed
    settings = {"PYTHONPATH": str(python_client), "QUANTD_SERVER": server.url}
    (small_model / "1_Pooling").mkdir()
    (small_model / "1_Pooling/config.json").write_text("{}")
    (small_model / "modules.json").write_text('[{"path": "1_Pooling"}]')

    def pipeline(key):
        example = [
            sys.executable,
            ROOT / "examples/client_pipeline.py",
            small_model,
            tmp_path / "out",
        ]
        environment = os.environ | settings | {"QUANTD_API_KEY": key}
        return subprocess.run(example, env=environment, capture_output=True, text=True)

    assert "unknown, or has been revoked" in pipeline("wrong").stderr
    done = pipeline(key)
    assert (done.returncode, done.stderr) == (0, "")
    assert f"-> {(tmp_path / 'out/model.safetensors').stat().st_size} bytes" in done.stdout
    assert (tmp_path / "out/read me.txt").read_text() == "notes"
    assert (tmp_path / "out/1_Pooling/config.json").read_text() == "{}"


def test_openapi_generators_python_client_runs_a_job(keyed, small_model, tmp_path, monkeypatch):
    generate("python", tmp_path / "client", "--package-name", "quantd_generated")
    monkeypatch.syspath_prepend(tmp_path / "client")
    api, (server, key) = importlib.import_module("quantd_generated"), keyed
    client = api.ApiClient(api.Configuration(host=server.url, access_token=key))
    checkpoints, jobs = api.CheckpointsApi(client), api.JobsApi(client)

    checkpoint = checkpoints.create_checkpoint(api.CheckpointRequest(name="generated"))
    for path in small_model.iterdir():
        checkpoints.upload_file(checkpoint.id, path.name, path.read_bytes())
    assert len(checkpoints.complete_checkpoint(checkpoint.id, api.CompleteRequest()).tensors) == 2
    request = api.JobRequest(
        checkpoint_id=checkpoint.id,
        scheme=api.Scheme.INT4,
        rules=[api.Rule(match="*.bias", scheme=api.Target.KEEP)],
        limits=api.Limits(max_bytes=20_000),
    )
    assert api.PlansApi(client).create_plan(request).runnable
    job = jobs.get_job(jobs.submit_job(request, idempotency_key="once").id, wait=60)
    assert job.state == api.State.SUCCEEDED
    assert jobs.get_verdict(job.id).passed
    assert [tensor.scheme for tensor in jobs.get_report(job.id).tensors] == [None, "int4"]
    for file in job.files:
        assert hashlib.sha256(jobs.download_job_file(job.id, file.path)).hexdigest() == file.sha256
    assert [listed.id for listed in jobs.list_jobs(state=api.State.SUCCEEDED).items] == [job.id]

    batches, each = api.BatchesApi(client), [api.BatchJob(scheme=api.Scheme.FP8), api.BatchJob()]
    batch = batches.submit_batch(api.BatchRequest(checkpoint_id=checkpoint.id, jobs=each))
    assert batches.get_batch(batch.id, wait=60).passed
    assert batches.cancel_batch(batch.id).state == api.State.SUCCEEDED
    batches.delete_batch(batch.id)


def test_the_typescript_client_compiles(tmp_path):
    generate("typescript-fetch", tmp_path)
    flags = [
        "--noEmit",
        "--strict",
        "--target",
        "es2020",
        "--moduleResolution",
        "node",
        "--types",
        " ",
    ]
    subprocess.run(["tsc", *flags, tmp_path / "index.ts"], check=True)

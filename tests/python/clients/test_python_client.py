"""The Python package's client, against the real server."""

import hashlib
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import quantd
from quantd.paths import tree
from quantd.request import job_form, plan_form
from support.harness import ROOT, serve
from support.hub_stand_in import TOKEN, serve_hub

TEXT = "".join(f"The tide came in at {hour} and went out again. " for hour in range(20))


@pytest.fixture
def client(server):
    with quantd.Client(server.url) as connected:
        yield connected


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder


def lora(folder):
    """It adds 1 to every weight of `small_model`."""
    settings = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["fc"]}
    write(folder, {"adapter_config.json": json.dumps(settings)})
    factors = {
        f"base_model.model.fc.lora_{name}.weight": np.ones(shape, np.float32)
        for name, shape in {"A": (1, 256), "B": (64, 1)}.items()
    }
    save_file(factors, folder / "adapter_model.safetensors")
    return folder


def weight(folder):
    return load_file(folder / "model.safetensors")["fc.weight"]


def test_a_tree_arrives_whole_but_for_hidden_files_and_broken_links(
    server, client, small_model, tmp_path
):
    odd = 'notes/a "b"; 100% é.txt'
    files = {"modules.json": '[{"path": "2_Dense"}]', "2_Dense/config.json": "{}", odd: "odd"}
    write(small_model, files | {".env": "KEY=1", ".git/HEAD": "main", "notes/.venv/python": ""})
    save_file({"linear.weight": np.ones((8, 64), np.float32)}, tmp_path / "blob")
    (small_model / "2_Dense/model.safetensors").symlink_to(tmp_path / "blob")
    (small_model / "dangling").symlink_to("nowhere")
    (small_model / "notes/loop").symlink_to(small_model)
    (small_model / "notes/above").symlink_to(tmp_path)
    os.mkfifo(small_model / "pipe")
    expected = {*files, "2_Dense/model.safetensors", "model.safetensors", "read me.txt"}
    assert tree(small_model).keys() == expected
    job = client.quantize(small_model, tmp_path / "out")
    stored = server.call(f"/checkpoints/{job.fields['checkpoint_id']}")
    assert {file["path"] for file in stored["files"]} == expected
    dense = tmp_path / "out/2_Dense/model.safetensors"
    assert dense.read_bytes() == (tmp_path / "blob").read_bytes()


def test_a_repository_in_the_hugging_face_cache_is_sent_once(client, small_model, tmp_path):
    cache = write(tmp_path / "models--a--b", {"refs/main": "abc", "blobs/1": ""})
    shutil.copy(small_model / "model.safetensors", cache / "blobs/1")
    (cache / "snapshots/abc").mkdir(parents=True)
    (cache / "snapshots/abc/model.safetensors").symlink_to("../../blobs/1")
    assert tree(cache).keys() == {"refs/main", "snapshots/abc/model.safetensors"}
    client.quantize(cache, tmp_path / "out", scheme="f32")
    assert np.array_equal(weight(tmp_path / "out"), weight(small_model))


def test_it_needs_no_torch_and_few_descriptors(server, small_model, tmp_path):
    write(small_model, {f"logs/{number}.txt": str(number) for number in range(100)})
    script = """
import resource, sys
sys.modules.update(dict.fromkeys(["torch", "numpy", "safetensors"]))
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
import quantd
quantd.Client(sys.argv[1]).quantize(*sys.argv[2:])
"""
    command = [sys.executable, "-c", script, server.url, small_model, tmp_path / "out"]
    subprocess.run(command, cwd=ROOT / "python", check=True)
    assert (tmp_path / "out/model.safetensors").exists()


def test_a_large_file_is_streamed_and_an_early_refusal_is_heard(client, tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(64 << 20)
    assert max(map(len, job_form(tmp_path, {}))) <= 1 << 20
    with pytest.raises(quantd.QuantdError, match="invalid_option"):
        client.submit(tmp_path, scheme="int7")


def test_refused_and_deleted_jobs_leave_nothing_on_the_server(small_model):
    with serve() as server, quantd.Client(server.url) as client:
        with pytest.raises(quantd.QuantdError, match="unmatched_rule"):
            client.submit(small_model, rules=[{"match": "none", "scheme": "keep"}])
        client.delete(client.wait(client.submit(small_model)))
        client.delete(client.wait(client.submit_batch(small_model, jobs=[{}])))
        assert server.call("/checkpoints")["items"] == []


def test_models_and_adapters_come_from_anywhere(small_model, tmp_path):
    adapter = lora(tmp_path / "lora")
    archive = shutil.make_archive(tmp_path / "packed", "zip", adapter)
    holding = shutil.copytree(small_model, tmp_path / "holding")
    shutil.copytree(adapter, holding / "lora_adapter")
    with serve_hub() as hub:
        for repo, folder in {"org/base": small_model, "org/lora": adapter}.items():
            hub.add_commit(repo, {path.name: path.read_bytes() for path in folder.iterdir()})
        flags = ["--hf-endpoint", hub.url, "--hf-token", TOKEN, "--source-root", tmp_path]
        with serve(*flags) as server, quantd.Client(server.url) as client:
            requests = [
                (small_model, {"adapter": adapter}),
                (holding, {}),
                ("hf://org/base", {"adapter": archive}),
                (None, {"source": small_model, "adapter": "hf://org/lora"}),
                (None, {"checkpoint_id": server.upload(small_model), "adapter_source": adapter}),
            ]
            for number, (model, options) in enumerate(requests):
                client.quantize(model, tmp_path / str(number), scheme="f32", **options)
                assert np.allclose(weight(tmp_path / str(number)), weight(small_model) + 1)
            with pytest.raises(quantd.QuantdError, match="source_not_allowed"):
                client.submit("s3://bucket/model")


@pytest.mark.parametrize("option", ["calibration", "evaluation_text", "imatrix"])
@pytest.mark.parametrize("kind", [str, lambda path: path])
def test_a_path_is_sent_as_a_file_of_raw_bytes(tmp_path, option, kind):
    content = b"PAR1\xff\x00\r\n"
    (tmp_path / "rows.parquet").write_bytes(content)
    body = b"".join(job_form(None, {option: kind(tmp_path / "rows.parquet")}))
    assert f'name="{option}"; filename="rows.parquet"\r\n\r\n'.encode() + content in body


def test_a_text_is_a_keyword_or_itself_or_a_files_content(client, tmp_path, monkeypatch):
    from support.models.families import default_model
    from support.models.tiny_tokenizer import write_tokenizer

    default_model("llama").save_pretrained(tmp_path / "model")
    write_tokenizer(tmp_path / "model", 320, "llama")
    monkeypatch.chdir(write(tmp_path, {"text.txt": TEXT, "builtin": TEXT}))
    for text in (TEXT, "text.txt", tmp_path / "text.txt"):
        job = client.wait(client.submit("model", evaluation_text=text, effort="search"))
        assert hashlib.sha256(TEXT.encode()).hexdigest() in job.fields["options"]["evaluation_text"]
    for text, kind in {"builtin": "builtin", "./builtin": "own"}.items():
        assert client.plan("model", scheme="q4_0", calibration=text)["calibration"] == kind
    with pytest.raises(FileNotFoundError):
        client.submit("model", calibration=tmp_path / "missing.txt")
    with pytest.raises(ValueError, match="give calibration outside"):
        client.submit_batch("model", jobs=[{"calibration": "text.txt"}])


def test_a_plan_sends_only_headers_and_foretells_the_report(client, tmp_path):
    model = write(tmp_path / "model", {"modules.json": '[{"path": "2_Dense"}]', "2_Dense/a": ""})
    for name in ("model.safetensors", "2_Dense/model.safetensors", "model.fp16.safetensors"):
        save_file({"fc.weight": np.ones((1024, 1024), np.float32)}, model / name)
    assert sum(map(len, plan_form(model, {}))) < 1 << 20
    plan = client.plan(model, scheme="int4")
    job = client.submit(model, scheme="int4", limits={"max_bytes": 1})
    assert client.report(job)["summary"]["output_bytes"] == plan["output_bytes"]
    assert "fc.weight" in client.report(job, "csv").splitlines()[1]


def test_a_batch_gives_each_result_and_a_comparison(client, small_model, tmp_path):
    jobs = [{"scheme": "f32"}, {}, {"format": "burnpack"}]
    batch = client.submit_batch(small_model, jobs=jobs, scheme="int4")
    out = client.download(batch, tmp_path / "out")
    assert sorted(path.relative_to(out).as_posix() for path in out.glob("*/model.*")) == [
        "f32/model.safetensors",
        "int4-2/model.safetensors",
        "int4-3/model.bpk",
    ]
    assert [row["scheme"] for row in client.report(batch)["rows"]] == ["f32", "int4", "int4"]
    assert "| " in client.report(batch, "markdown")


def test_a_batch_that_misses_a_limit_raises_and_keeps_its_results(client, small_model, tmp_path):
    batch = client.submit_batch(small_model, jobs=[{}, {"limits": {"max_bytes": 1}}])
    with pytest.raises(quantd.QuantdError, match="limits_missed"):
        client.download(batch, tmp_path / "out")
    assert (client.download(batch.jobs[0], tmp_path / "out") / "model.safetensors").exists()


def test_jobs_and_batches_are_cancelled(small_model):
    with serve("--workers", "0") as server, quantd.Client(server.url) as client:
        for work in (client.submit(small_model), client.submit_batch(small_model, jobs=[{}, {}])):
            assert client.refresh(work).state == "queued"
            assert client.cancel(work).state == "cancelled"
            with pytest.raises(quantd.QuantdError, match="cancelled"):
                client.wait(work)

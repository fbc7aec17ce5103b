"""Publishing to a stand-in for the Hub and to a real S3 store, also through a crash."""

import itertools
import json
import os
import random
import signal
import subprocess
import threading
import time
import urllib.error
from collections import Counter

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.numpy import save, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from support.cluster import HTTP, Cluster
from support.command_line import saved
from support.harness import BINARY, create_key, serve
from support.hub_stand_in import TOKEN, RefusalError, serve_hub, sha256
from support.models.released_models import write_shards
from support.models.tiny_tokenizer import write_tokenizer
from support.services import BUCKET, eventually, services

MANIFEST = "quantd-manifest.json"
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 512}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with serve_hub() as running:
        running.client = huggingface_hub.HfApi(endpoint=running.url, token=TOKEN)
        running.fetch = lambda repo: running.client.snapshot_download(
            repo, local_dir=tmp_path / repo
        )
        yield running


def hub_flags(hub, token=TOKEN, domain="127.0.0.1"):
    flags = ["--hf-endpoint", hub.url, "--hf-redirect-domain", domain]
    return [*flags, "--destination-root", "hf://org", "--hf-write-token", token]


def weights(rows):
    return {"w": np.random.default_rng(0).standard_normal((rows, 4096), dtype=np.float32)}


def assert_whole(files, job):
    """Takes each file's content by its path."""
    listed = {file["path"]: file["sha256"] for file in json.loads(files[MANIFEST])["files"]}
    found = {path: sha256(content) for path, content in files.items()}
    assert {path: found[path] for path in found.keys() - {MANIFEST, ".gitattributes"}} == listed
    assert all(listed[f["path"]] == f["sha256"] for f in job["files"] if f["path"] != "README.md")


def outcome(job):
    return job["publications"][0]["state"], job["publications"][0]["error"]


def test_what_the_real_client_uploads_is_quantized_and_published_for_it_to_download(hub, tmp_path):
    saved(tmp_path / "model")
    (tmp_path / "model/README.md").write_text("---\nlicense: mit\ntags:\n- chat\n---\nOur words.")
    (tmp_path / "model/tokens.txt").write_text("x" * 100_000)
    hub.client.create_repo("org/original")
    added = [huggingface_hub.CommitOperationAdd(f.name, f) for f in (tmp_path / "model").iterdir()]
    hub.client.create_commit("org/original", added, commit_message="Add the model")
    assert hub.parts

    with serve(*hub_flags(hub), "--hf-token", TOKEN) as server:

        def run(scheme, destination, **options):
            fields = {"source": "hf://org/original", "scheme": scheme, "destination": destination}
            request = fields | {"runtime": "vllm"} | options
            return server.call("/jobs?wait=120", "-d", json.dumps(request))

        job = run("int8", "hf://org/small")
        assert (job["name"], outcome(job)) == ("original", ("published", None))
        assert len(hub.commits["org/small"]) == 2
        assert "org/small" in hub.private
        hub.fetch("org/small")
        fetched = [file for file in (tmp_path / "org/small").iterdir() if file.is_file()]
        assert_whole({file.name: file.read_bytes() for file in fetched}, job)
        card = huggingface_hub.ModelCard.load(tmp_path / "org/small/README.md")
        assert (card.data.base_model, card.data.license) == ("org/original", "mit")
        assert card.data.tags == ["chat"]
        assert "vllm serve org/small" in card.text
        assert card.text.endswith("Our words.\n")

        assert "already holds" in outcome(run("fp8", "hf://org/small"))[1]
        assert outcome(run("int8", "hf://org/small")) == ("published", None)
        with pytest.raises(RuntimeError, match="own model"):
            run("fp8", "hf://ORG/Original", overwrite=True)
        assert len(hub.commits["org/original"]) == 2
        replaced = run("q8_0", "hf://org/small", runtime="llama.cpp", overwrite=True)
        assert_whole(hub.files("org/small"), replaced)
        assert len(hub.commits["org/small"]) == 3


def test_an_outage_is_waited_out_and_a_refusal_is_not(hub, tmp_path):
    save_file(weights(128), tmp_path / "model.safetensors")
    failures = ["/part/", "/commit/"]

    def fail_once(_, path):
        if failures and failures[0] in path:
            raise RefusalError(503, f"No {failures.pop(0)}")

    def publish(name, **flags):
        with serve(*hub_flags(hub, **flags)) as server:
            job = server.run(tmp_path / "model.safetensors", destination=f"hf://org/{name}")
            assert TOKEN not in server.log.read_text()
        return job, job["publications"][0]

    _, refused = publish("a", token="hf_other")
    assert (refused["state"], refused["attempts"]) == ("failed", 1)
    assert "401" in refused["error"]
    assert "--hf-redirect-domain" in publish("b", domain="storage.invalid")[1]["error"]
    assert not hub.parts

    hub.before = fail_once
    job, published = publish("c")
    assert (published["state"], published["attempts"]) == ("published", 1)
    assert_whole(hub.files("org/c"), job)


def test_each_of_2000_parts_is_tried_again_by_itself(hub, tmp_path):
    save_file(weights(2000), tmp_path / "model.safetensors")
    hub.chunk_bytes, draws, requests = 4096, random.Random(0), Counter()
    failures = itertools.cycle([(503, "Slow down"), (400, b"<Code>RequestTimeout</Code>")])

    def fail_one_in_a_hundred(_, path):
        requests[path.split("/")[1]] += 1
        if draws.random() < 0.01:
            raise RefusalError(*(next(failures) if "/part/" in path else (500, "No")))

    hub.before = fail_one_in_a_hundred
    with serve(*hub_flags(hub)) as server:
        job = server.run(tmp_path / "model.safetensors", destination="hf://org/m")
    assert_whole(hub.files("org/m"), job)
    print(f"{requests['part']} requests for {len(hub.parts)} parts")
    assert 2000 <= len(hub.parts) < requests["part"] <= 1.05 * len(hub.parts)


def test_what_the_hub_says_before_an_upload_is_heeded(hub, tmp_path):
    save_file(weights(128), tmp_path / "model.safetensors")

    def publish(name, route, *refusal):
        times = []

        def refuse_once(_, path):
            if route in path:
                times.append(time.monotonic())
                if len(times) == 1:
                    raise RefusalError(*refusal)

        hub.before = refuse_once
        job = server.run(tmp_path / "model.safetensors", destination=f"hf://org/{name}")
        assert job["publications"][0]["attempts"] == 1
        return outcome(job), times

    with serve(*hub_flags(hub)) as server:
        body = json.dumps({"errors": [{"message": "No such licence"}]}).encode()
        (state, error), _ = publish("a", "/validate-yaml", 400, body)
        assert (state, "No such licence" in error, hub.parts) == ("failed", True, {})

        result, times = publish("b", "/preupload/", 429, "Later", {"RateLimit": '"api";r=0;t=2'})
        assert (result, times[1] - times[0] >= 2) == (("published", None), True)

        for status in (401, 402):
            hub.add_commit(f"org/empty{status}", {})
            assert publish(f"empty{status}", "/create", status, "No")[0] == ("published", None)


def test_a_result_of_over_50_gb_is_split_for_the_hub_alone(hub, tmp_path):
    config = AutoConfig.for_model("llama", **LLAMA_70B)
    config.save_pretrained(tmp_path / "large")
    write_tokenizer(tmp_path / "large", config.vocab_size, "llama")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    write_shards(tmp_path / "large", model.state_dict())
    lengths = {file.name: file.stat().st_size for file in tmp_path.glob("large/*.safetensors")}
    for name in lengths:
        os.truncate(tmp_path / "large" / name, 1 << 16)
    files = [part for file in tmp_path.glob("large/*") for part in ("-F", f"file=@{file}")]
    with serve(*hub_flags(hub), "--destination-root", str(tmp_path)) as server:

        def sizes(destination, **options):
            fields = {"lengths": json.dumps(lengths), "scheme": "q8_0", "effort": "fast"}
            fields |= {"destination": destination} | options
            form = [
                part for it in fields.items() for part in ("--form-string", "{}={}".format(*it))
            ]
            plan = server.call("/plans", *form, *files)
            assert plan["runnable"], plan["blockers"]
            return {f["path"]: f["bytes"] for f in plan["files"] if f["path"].endswith(".gguf")}

        parts = sizes("hf://org/large")
        assert list(parts) == [f"model-0000{number}-of-00002.gguf" for number in (1, 2)]
        assert max(parts.values()) < 50e9 < sum(parts.values())
        assert list(sizes("hf://org/large", scheme="q4_0")) == ["model.gguf"]
        assert list(sizes("hf://org/large", runtime="ollama")) == list(parts)
        assert list(sizes(str(tmp_path / "out"))) == ["model.gguf"]
        assert len(sizes("hf://org/large", max_shard_bytes=20e9)) == 4


def test_a_token_that_is_bound_to_a_tenant_serves_no_other(hub, tmp_path):
    hub.add_commit("org/private", {"model.safetensors": save(weights(8))})
    keys = {name: create_key(tmp_path, "--tenant", name) for name in ("owner", "other")}
    with serve("--hf-endpoint", hub.url, "--hf-token", f"owner={TOKEN}", data=tmp_path) as server:

        def plan(tenant):
            request = json.dumps({"source": "hf://org/private"})
            return server.call("/plans", "-d", request, f"-HAuthorization: Bearer {keys[tenant]}")

        assert plan("owner")["runnable"]
        with pytest.raises(RuntimeError, match="401"):
            plan("other")


def test_a_write_that_the_hub_redirects_is_not_followed(hub, tmp_path):
    save_file(weights(8), tmp_path / "model.safetensors")
    hub.add_commit("other/moved", {})

    def redirect(_, path):
        if "org/m/commit" in path:
            raise RefusalError(307, "Moved", {"Location": path.replace("org/m", "other/moved")})

    hub.before = redirect
    with serve(*hub_flags(hub)) as server:
        state, error = outcome(server.run(tmp_path / "model.safetensors", destination="hf://org/m"))
    assert (state, "307" in error, hub.files("other/moved")) == ("failed", True, {})


def test_the_command_line_publishes_with_the_users_own_token(hub, tmp_path):
    save_file(weights(128), tmp_path / "model.safetensors")
    command = [
        BINARY,
        "quantize",
        "model.safetensors",
        "--device",
        "cpu",
        "--json",
        "-o",
        "hf://me/m",
    ]

    def run(*flags, token=TOKEN):
        settings = {"HF_ENDPOINT": hub.url, "HF_TOKEN": token, "TMPDIR": str(tmp_path)}
        options = {"cwd": tmp_path, "capture_output": True, "text": True}
        return subprocess.run([*command, *flags], env=os.environ | settings, **options)

    hub.storage = hub.url
    assert "needs HF_TOKEN" in run(token="").stderr
    result = json.loads(run().stdout)
    assert_whole(hub.files("me/m"), result)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
    refused = run("--scheme", "int4")
    assert (refused.returncode, "already holds" in refused.stderr) == (1, True)
    assert [kept.name for kept in tmp_path.glob("quantd-result-*/*")] == ["model.safetensors"]


@pytest.fixture
def cluster(hub, tmp_path):
    (tmp_path / "published").mkdir()
    flags = [*hub_flags(hub), "--destination-root", f"s3://{BUCKET}/out,{tmp_path}/published"]
    with services() as (daemons, settings), Cluster(tmp_path, daemons, settings, flags) as running:
        yield running


def publish_and_kill(cluster, destination, file, is_time):
    """Kills both replicas once `is_time` says so, starts one again, and returns the ended job."""
    job = cluster.submit(destination, file, "f32", None, destination=destination)
    while not is_time():
        pass
    for replica in cluster.replicas:
        replica.stop(signal.SIGKILL)
    assert cluster.sql(f"SELECT state FROM publications WHERE task_id = '{job}'") == ["publishing"]
    yield
    for replica in cluster.replicas:
        replica.start()
    job = json.loads(cluster.call(f"/jobs/{job}?wait=50"))
    assert (outcome(job), job["publications"][0]["attempts"]) == (("published", None), 2)
    yield job


@pytest.mark.slow
def test_a_killed_replica_leaves_one_whole_copy(cluster, hub, tmp_path):
    def objects():
        listed = cluster.s3.list_objects_v2(Bucket=BUCKET, Prefix="out/m/").get("Contents", [])
        read = lambda key: cluster.s3.get_object(Bucket=BUCKET, Key=key)["Body"].read()  # noqa: E731
        return {item["Key"].removeprefix("out/m/"): read(item["Key"]) for item in listed}

    large, folder = save(weights(12_000)), tmp_path / "published/m"
    is_sending = lambda: cluster.unfinished_parts("out/")  # noqa: E731
    steps = publish_and_kill(cluster, f"s3://{BUCKET}/out/m", large, is_sending)
    next(steps)
    assert MANIFEST not in objects()
    job = next(steps)
    assert_whole(objects(), job)
    eventually("no parts to be left", lambda: not cluster.unfinished_parts("out/"), seconds=5)

    is_writing = lambda: len(list(folder.glob(".quantd-*"))) > 1  # noqa: E731
    *_, job = publish_and_kill(cluster, str(folder), large, is_writing)
    assert_whole({file.name: file.read_bytes() for file in folder.iterdir()}, job)

    for rows, (moment, route) in enumerate([("before", "/complete/"), ("after", "/commit/")], 128):
        reached, killed = threading.Event(), threading.Event()

        def hold(_, path, route=route, reached=reached, killed=killed):
            if route in path and not reached.is_set():
                reached.set()
                killed.wait()

        setattr(hub, moment, hold)
        steps = publish_and_kill(cluster, f"hf://org/{moment}", save(weights(rows)), reached.wait)
        next(steps)
        killed.set()
        job = next(steps)
        assert_whole(hub.files(f"org/{moment}"), job)
        assert len(hub.commits[f"org/{moment}"]) == 2


def test_the_stores_prefix_is_no_destination_and_the_queue_does_not_decide_readiness(tmp_path):
    flags = ["--destination-root", f"s3://{BUCKET}", "--source-root", f"s3://{BUCKET}"]
    with services() as (daemons, settings), Cluster(tmp_path, daemons, settings, flags) as cluster:
        url, stored = next(cluster.urls), f"s3://{BUCKET}/faults/blobs"
        for request in ({"source": stored}, {"source": "/a", "destination": stored}):
            with pytest.raises(urllib.error.HTTPError) as refusal:
                HTTP.open(f"{url}/jobs", json.dumps(request).encode())
            assert b"its own data" in refusal.value.read()

        daemons["nats"].stop(signal.SIGKILL)
        assert HTTP.open(f"{url}/readyz").status == 200
        job = cluster.submit("a", save(weights(8)), "int8", None)
        daemons["nats"].start()
        assert json.loads(cluster.call(f"/jobs/{job}?wait=50"))["state"] == "succeeded"

"""The example pipeline, as its users run it."""

import os
import subprocess

from support.harness import ROOT


def run_pipeline(server, **settings):
    environment = os.environ | {"QUANTD_URL": server.url} | settings
    script = ROOT / "examples/pipeline.sh"
    return subprocess.run([script], env=environment, capture_output=True, text=True, check=False)


def test_four_models_go_from_over_their_targets_to_under_them(server):
    done = run_pipeline(server)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("PASS") == 5
    for job in server.call("/jobs?limit=4")["items"]:
        summary, target = job["summary"], job["options"]["limits"]["max_bytes"]
        assert summary["original_bytes"] > target > summary["output_bytes"]
        assert summary["reduction_percent"] >= 73


def test_a_miss_fails_the_pipeline_and_says_which(server):
    done = run_pipeline(server, DQN_MAX_BYTES="1000000")
    assert done.returncode == 1
    assert [line.split()[0] for line in done.stdout.splitlines() if "FAIL" in line] == [
        "DQN",
        "Total",
    ]
    assert "max_bytes is 1000000" in done.stderr

"""Saves what the release build stores and answers, so that every later one has to open it.

Usage: PYTHONPATH=tests/python python tests/python/scripts/make_release_fixture.py NAME

Run it whenever a release adds a migration or changes a result's layout. Never edit what it wrote.
"""

import json
import sqlite3
import sys
from contextlib import closing

from support.harness import ROOT, form, serve

MODELS = ROOT / "tests/fixtures/models"
FILES = [
    MODELS / "qwen2/config.json",
    MODELS / "qwen2/model.safetensors",
    MODELS / "tokenizer.json",
]
JOBS = {
    "safetensors": {"scheme": "int4", "symmetric": False, "limits": {"min_sqnr_db": 30}},
    "compressed-tensors": {"scheme": "nvfp4", "format": "compressed-tensors"},
    "burnpack": {"scheme": "int8", "format": "burnpack"},
    "gguf": {"scheme": "q4_0"},
}
CALIBRATED = {"effort": "calibrated", "calibration": ROOT / "LICENSE", "calibration_tokens": 256}


def main(folder):
    with serve(data=folder / "data") as server:
        model = server.call("/checkpoints", *(f"-Ffile=@{file}" for file in FILES))["id"]
        unfinished = server.call("/checkpoints", "-X", "POST")["id"]
        server.curl(f"/checkpoints/{unfinished}/files/config.json?part=2", "-T", str(FILES[0]))
        requests = JOBS | {"calibrated": CALIBRATED | {"evaluate": True}}
        jobs = {name: server.run(model, name=name, **options) for name, options in requests.items()}
        for name, job in jobs.items():
            server.download(job, folder / "results" / name)
        rows = json.dumps({"rows": [{"job_id": job["id"]} for job in jobs.values()]})
        comparison = server.call("/comparisons?wait=60", "-d", rows)["id"]
        both = {"checkpoint_id": model, "jobs": [{"scheme": "int8"}, {"scheme": "q8_0"}]}
        batch = server.call("/batches?wait=60", *form(both))["id"]
        routes = [
            f"/batches/{batch}",
            f"/checkpoints/{model}",
            f"/checkpoints/{unfinished}",
            f"/comparisons/{comparison}",
        ]
        routes += [f"/jobs/{job['id']}{end}" for job in jobs.values() for end in ("", "/report")]
        answers = {route: server.call(route) for route in routes}
    with serve("--workers", "0", data=folder / "data") as server:
        options = {"checkpoint_id": model, "scheme": "fp8"} | CALIBRATED
        queued = server.call("/jobs", *form(options))
    with closing(sqlite3.connect(folder / "data/quantd.db")) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    (folder / "data/quantd.reserve").unlink()
    (folder / "answers.json").write_text(json.dumps({"queued": queued["id"], "answers": answers}))


if __name__ == "__main__":
    main(ROOT / "tests/fixtures/releases" / sys.argv[1])

"""Kills a calibration of SmolLM2 at three random moments, and bounds the layers that it repeats.

Usage: python -m benches.server.resuming [TOKENS]

Under `python tests/python/support/services.py`, it runs as in a cluster.
"""

import os
import random
import re
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from support.harness import SMOLLM2, Server, form, model_folder, serve

KILLS = 3


def backend() -> list[str]:
    if "QUANTD_TEST_POSTGRES" not in os.environ:
        return []
    return [
        f"--database-url={os.environ['QUANTD_TEST_POSTGRES']}/postgres",
        f"--queue-url={os.environ['QUANTD_TEST_NATS']}",
        f"--store-url=s3://{os.environ['QUANTD_TEST_BUCKET']}/resuming",
        "--lease=4s",
    ]


def saves(server: Server) -> list[int]:
    found = re.findall(r"saved the finished layers layers=(\d+)", server.log.read_text())
    return list(map(int, found))


def measure(data: Path, tokens: int) -> None:
    options = {"scheme": "int4", "effort": "calibrated", "calibration": "builtin", "cache": False}
    options["calibration_tokens"] = tokens
    with serve(*backend(), data=data) as server:
        checkpoint, start = server.upload(model_folder(SMOLLM2)), time.perf_counter()
        undisturbed = server.run(checkpoint, **options)
        taken = time.perf_counter() - start
        job = server.call("/jobs", *form({"checkpoint_id": checkpoint, **options}))["id"]
    attempts = []
    for _ in range(KILLS):
        with serve(*backend(), data=data) as server:
            while "job started" not in server.log.read_text():
                time.sleep(0.02)
            time.sleep(random.uniform(0.1, 0.3) * taken)
            attempts.append(saves(server))
    with serve(*backend(), data=data) as server:
        resumed = server.call(f"/jobs/{job}?wait=3600")
        attempts.append(saves(server))
    # A kill came after one attempt's last save, and before the layer of the next one's first.
    steps = [later[0] - earlier[-1] for earlier, later in pairwise(attempts)]
    print(f"{taken:.0f} s undisturbed; the attempts saved after the layers {attempts}")
    print(
        f"same bytes: {resumed['files'] == undisturbed['files']}; repeated at most {steps} layers"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        measure(Path(home), int(sys.argv[1]) if sys.argv[1:] else 16_384)

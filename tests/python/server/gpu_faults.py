"""A server outlives a full card and a kernel that crashes. It needs a GPU, PyTorch and gcc.

Usage: pytest tests/python/server/gpu_faults.py
"""

import socket
import subprocess
import time
from contextlib import suppress

import numpy as np
import pytest
import torch

from support.harness import ROOT, file_fields, form, serve, write_safetensors

# Stands before NVRTC, and makes the kernels that are compiled while a file exists crash at once.
SABOTEUR = r"""
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int nvrtcCreateProgram(void* program, char* source, char* name, int count, void* a, void* b) {
  __typeof__(nvrtcCreateProgram)* real = dlsym(RTLD_NEXT, "nvrtcCreateProgram");
  if (access(getenv("SABOTAGE"), F_OK) == 0) {
    asprintf(&source, "#define __shfl_xor_sync(mask, x, by) (__trap(), x)\n%s", source);
  }
  return real(program, source, name, count, a, b);
}
"""


@pytest.fixture
def weights(tmp_path):
    draws = np.random.default_rng(0).standard_normal(2**20, dtype=np.float32)
    return write_safetensors(tmp_path / "m", {"w": ("F32", [8192, 4096], draws)})


def failure(server, *fields):
    job = server.call("/jobs?wait=60", *fields)
    print(job["error"])
    return job["error"]


def test_a_full_card_fails_the_job_and_not_the_worker(weights):
    models = ROOT / "tests/fixtures/models"
    tiny = [f"-Ffile=@{models / 'llama' / name}" for name in ("config.json", "model.safetensors")]
    calibrated = [*tiny, *form({"effort": "calibrated", "cache": False})]
    with serve(device="cuda") as server:
        assert failure(server, *calibrated) is None
        hogs = []
        for size in (2**30, 2**25, 2**21):
            with suppress(torch.OutOfMemoryError):
                while True:
                    hogs.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        assert "out of memory" in failure(server, *file_fields(weights))["detail"]
        assert failure(server, *calibrated)["code"] == "insufficient_memory"
        hogs.clear()
        torch.cuda.empty_cache()
        assert failure(server, *calibrated) is None
        assert server.run(weights)["files"] == server.run(weights, device="cpu")["files"]


def test_a_crashed_kernel_fails_its_job_and_the_worker_goes_on(weights, tmp_path, monkeypatch):
    compiler = [
        "gcc",
        "-D_GNU_SOURCE",
        "-shared",
        "-fPIC",
        "-o",
        tmp_path / "libnvrtc.so",
        "-xc",
        "-",
    ]
    linking = ["-Wl,--no-as-needed", "-L/usr/local/cuda/lib64", "-lnvrtc"]
    subprocess.run(compiler + linking, input=SABOTEUR, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("SABOTAGE", str(tmp_path / "flag"))
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with serve(device="cuda", port=port) as server:
        checkpoint = server.upload(weights)
        (tmp_path / "flag").touch()
        route = f"/jobs/{server.call('/jobs', *form({'checkpoint_id': checkpoint}))['id']}"
        patient = ["--retry", "30", "--retry-all-errors", "--retry-delay", "1"]
        while (job := server.call(route, *patient))["error"] is None:
            assert job["state"] != "succeeded"
            time.sleep(0.1)
        print(job["error"])
        assert job["error"]["code"] == "device_error"
        assert "restarting" in job["error"]["detail"]
        (tmp_path / "flag").unlink()
        server.curl("/readyz", *patient)
        assert server.run(checkpoint)["device"] == "cuda:0"

"""A split GGUF result in llama.cpp."""

import subprocess

import numpy as np

from support import llama_cpp
from support.harness import BINARY
from support.models.families import TOKENS, family_folder

OPTIONS = {"scheme": "f32", "format": "gguf", "evaluate": True}


def test_llama_cpp_runs_the_parts_as_the_whole(server, tmp_path):
    checkpoint = server.upload(family_folder("qwen3_moe"))
    whole = server.download(server.run(checkpoint, **OPTIONS), tmp_path / "whole") / "model.gguf"
    job = server.run(checkpoint, max_shard_bytes=1 << 20, **OPTIONS)
    parts = sorted(server.download(job, tmp_path / "parts").glob("*.gguf"))
    assert len(parts) > 3
    assert parts[0].name == f"model-00001-of-{len(parts):05}.gguf"
    assert job["model_quality"]["kl_divergence"] < 1e-6
    assert np.array_equal(llama_cpp.logits(parts[0], TOKENS), llama_cpp.logits(whole, TOKENS))
    joined = server.run(job["output_checkpoint_id"], scheme="f32", format="gguf")
    assert (server.download(joined, tmp_path) / "model.gguf").read_bytes() == whole.read_bytes()


def test_what_takes_one_file_refuses_the_parts(tmp_path):
    source = family_folder("qwen3_moe")
    options = ["--scheme", "f32", "--format", "gguf", "--max-shard-bytes", str(1 << 20)]
    command = [BINARY, "quantize", source, "-o", tmp_path / "one.gguf", *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode != 0
    assert "give --output a folder's name" in done.stderr

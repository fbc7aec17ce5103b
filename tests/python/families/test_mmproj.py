"""Towers as `mmproj` files, against llama.cpp's converter and its program for images."""

import functools
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from support import ggml, llama_cpp
from support.gguf_files import keys, run
from support.harness import codes
from support.models.seeing import NEWER, SEEING, write_seeing


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    parent = tmp_path_factory.mktemp("seeing")
    return {name: write_seeing(name, parent / name) for name in SEEING}


@pytest.fixture(scope="module")
def references(folders, tmp_path_factory):
    output = tmp_path_factory.mktemp("projectors")
    llama_cpp.convert_towers(folders.values(), output)
    return output


@pytest.fixture(scope="module")
def result(server, folders, tmp_path_factory):
    @functools.cache
    def folder(name):
        job = server.run(folders[name], scheme="q8_0")
        assert "tower_left_out" not in codes(job["warnings"]), job["warnings"]
        assert ("tower_needs_newer_build" in codes(job["warnings"])) == (name in NEWER)
        return server.download(job, tmp_path_factory.mktemp(name))

    return folder


@pytest.mark.parametrize("name", SEEING)
def test_tensors_and_keys_are_the_converters(result, references, name):
    ours, theirs = result(name) / "mmproj.gguf", references / f"{name}.gguf"
    assert keys(ours) == keys(theirs)
    our_tensors, their_tensors = ggml.read(ours), ggml.read(theirs)
    if name.startswith("mistral3"):
        # llama.cpp reads this row of the embeddings, which the converter leaves out by mistake.
        assert our_tensors.pop("v.token_embd.img_break").data.ndim == 1
    assert our_tensors.keys() == their_tensors.keys()
    for tensor, expected in their_tensors.items():
        found = our_tensors[tensor]
        assert found.tensor_type == expected.tensor_type, tensor
        np.testing.assert_allclose(
            found.data, expected.data, rtol=1e-6, err_msg=tensor, strict=True
        )


def answer(folder, image):
    files = ["-m", folder / "model.gguf", "--mmproj", folder / "mmproj.gguf", "--image", image]
    # A random model's likeliest token seldom changes, but one that is drawn from all of them does.
    drawing = ["--seed", "1", "--temp", "1", "--top-k", "0", "--top-p", "1", "--min-p", "0"]
    # It prints from another thread, and on a busy machine may exit before the last tokens are out.
    return run("llama-mtmd-cli", *files, *drawing, "-p", "what", "-n", "512", "-c", "2048")[:64]


@pytest.mark.parametrize("name", [name for name in SEEING if name not in NEWER])
def test_what_llama_cpp_says_depends_on_the_image(result, tmp_path, name):
    answers = []
    for seed in (0, 0, 1):
        pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).resize((112, 112)).save(tmp_path / "image.png")
        answers.append(answer(result(name), tmp_path / "image.png"))
    assert answers[0] == answers[1] != answers[2]


def test_a_rule_quantizes_the_tower_or_leaves_it_out_and_others_pass_it_by(
    server, folders, tmp_path
):
    def types(*rules):
        rules = [{"match": pattern, "scheme": scheme} for pattern, scheme in rules]
        job = server.run(folders["gemma3"], scheme="q4_0", rules=rules, evaluate=True)
        path = server.download(job, tmp_path / job["id"]) / "mmproj.gguf"
        return path.exists() and {tensor.tensor_type.name for tensor in ggml.read(path).values()}

    assert types(("*.attn_q.weight", "q8_0")) == {"F32", "F16", "BF16"}
    assert types(("v.*", "q8_0")) == {"F32", "F16", "Q8_0"}
    assert types(("v.*", "drop")) is False
    assert types(("*vision_tower*", "drop")) is False


def test_a_budget_holds_both_files(server, folders):
    budget = server.run(folders["qwen3_5"], scheme="q4_0")["summary"]["output_bytes"]
    job = server.run(folders["qwen3_5"], format="gguf", target_bytes=budget)
    sizes = [file["bytes"] for file in job["files"] if file["path"].endswith(".gguf")]
    assert len(sizes) == 2
    assert 0.95 * budget < sum(sizes) <= budget


def test_a_gguf_keeps_the_mmproj_that_came_with_it(server, folders, tmp_path):
    floats = server.download(server.run(folders["gemma3"], format="gguf", scheme="bf16"), tmp_path)
    sent = (floats / "mmproj.gguf").rename(floats / "mmproj-BF16.gguf")
    job = server.run(floats, scheme="q4_0")
    assert (server.download(job, tmp_path / "small") / sent.name).read_bytes() == sent.read_bytes()


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("preprocessor_config.json", {"image_std": None}, "`image_std`"),
        ("config.json", {"vision_config": {"hidden_act": "relu"}}, "`hidden_act`"),
        ("config.json", {"vision_config": {"num_hidden_layers": 2}}, "2 layers"),
    ],
)
def test_a_tower_that_cannot_be_converted_is_left_out_with_the_cause(
    server, folders, tmp_path, file, change, cause
):
    path = shutil.copytree(folders["gemma3"], tmp_path / "input") / file
    settings = json.loads(path.read_text())
    for key, value in change.items():
        settings[key] = settings[key] | value if isinstance(value, dict) else value
    path.write_text(json.dumps(settings))
    job = server.run(path.parent, scheme="q8_0")
    [warning] = [found for found in job["warnings"] if found["code"] == "tower_left_out"]
    assert cause in warning["message"]
    assert "mmproj.gguf" not in [file["path"] for file in job["files"]]

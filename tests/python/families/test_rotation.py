"""With `rotate`, each family is either refused or gives the original's logits in its runtimes."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from support import llama_cpp, mlx_models
from support.harness import codes, file_fields, form
from support.marks import slow_except, variants_slow
from support.models import families
from support.models.families import family_folder
from support.models.family_table import FAMILIES
from support.models.seeing import SEEING, write_seeing

# Each cause is paired with the starts of the names of the models that are refused for it.
REFUSED = {
    "scales each channel": ("gemma", "olmo", "muse_glimmer"),
    "several residual streams": ("qwen4", "glm5_next", "inkling2"),
    "quantd does not run": ("deepseek_v32", "glm_moe_dsa", "minimax_m3"),
    "always use this family's embedding": ("lfm2",),
}
ROTATED = {"scheme": "f32", "rotate": True}


def blockers(server, folder, **options):
    return server.call("/plans", *file_fields(folder), *form(options))["blockers"]


def expected_logits(name):
    return load_file(family_folder(name) / "logits")["logits"].numpy()


def assert_same_logits(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4 * expected.std())


def attachments(server, folder, **options):
    """The tensors of towers and draft layers, which have to be refused until rules drop them."""
    found = blockers(server, folder, **ROTATED, **options)
    assert all("towers and draft layers" in blocker["message"] for blocker in found), found
    return [tensor for blocker in found for tensor in blocker["tensors"]]


def dropping(tensors):
    return [{"match": tensor, "scheme": "drop"} for tensor in tensors]


@pytest.mark.parametrize("name", variants_slow(FAMILIES))
def test_a_family_is_refused_or_has_the_same_logits_in_transformers(server, tmp_path, name):
    if causes := [cause for cause, starts in REFUSED.items() if name.startswith(starts)]:
        with pytest.raises(RuntimeError, match=causes[0]):
            server.run(family_folder(name), **ROTATED)
        return
    has_tower = "vision_config" in AutoConfig.from_pretrained(family_folder(name))
    attached = attachments(server, family_folder(name), carry_over=False)
    assert bool(attached) == (has_tower or FAMILIES[name].draft)
    job = server.run(family_folder(name), rules=dropping(attached), carry_over=False, **ROTATED)
    result = server.download(job, tmp_path)
    config = AutoConfig.from_pretrained(result)
    if attached:
        # A result may keep transformers from filling a dropped tower with random weights.
        config.transformers_weights = None
    model, found = families.model_class(config).from_pretrained(
        result,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert attached or not any(found.values()), found
    assert_same_logits(families.logits(model).numpy(), expected_logits(name))
    stored = load_file(family_folder(name) / "model.safetensors")
    table = model.get_input_embeddings().weight
    assert not any(torch.equal(table, tensor.float()) for tensor in stored.values())
    assert "rotated" in codes(job["warnings"])


@pytest.mark.parametrize(
    "name",
    slow_except(
        ["qwen3", "granitemoe", "qwen3_5_text", "phi3", "deepseek_v3", "mamba2", "smollm3"],
        "qwen3",
        "granitemoe",
    ),
)
def test_llama_cpp_gives_the_originals_logits(server, tmp_path, name):
    result = server.download(server.run(family_folder(name), format="gguf", **ROTATED), tmp_path)
    found = llama_cpp.logits(result / "model.gguf", families.TOKENS)
    assert_same_logits(found, expected_logits(name))


@pytest.mark.parametrize("name", ["qwen3", "granitemoe", "qwen3_5", "deepseek_v3", "mamba2"])
def test_mlx_lm_gives_the_originals_logits(server, tmp_path, name):
    result = server.download(server.run(family_folder(name), format="mlx", **ROTATED), tmp_path)
    assert json.loads((result / "config.json").read_text())["tie_word_embeddings"] is False
    assert_same_logits(mlx_models.logits(result), expected_logits(name))


@pytest.mark.parametrize(("name", "start"), [("qwen3_vl", "v."), ("glm4_moe-mtp", "blk.")])
def test_gguf_refuses_a_tower_or_a_draft_layer_until_it_is_dropped(server, tmp_path, name, start):
    folder = write_seeing(name, tmp_path) if name in SEEING else family_folder(name)
    attached = attachments(server, folder, format="gguf")
    assert any(tensor.startswith(start) for tensor in attached)
    assert not blockers(server, folder, format="gguf", rules=dropping(attached), **ROTATED)


def test_a_releases_codes_are_not_carried_over(server):
    (blocker,) = blockers(server, family_folder("gpt_oss-mxfp4"), runtime="vllm", rotate=True)
    assert "codes cannot be carried over" in blocker["message"]


def test_a_gguf_file_and_an_importance_matrix_are_refused(server, f32, tmp_path):
    (blocker,) = blockers(server, f32("llama")[0], scheme="q8_0", rotate=True)
    assert "this is a GGUF file" in blocker["message"]
    folder = shutil.copytree(family_folder("llama"), tmp_path / "model")
    (folder / "model.imatrix").write_bytes(bytes(16))
    with pytest.raises(RuntimeError, match="importance matrix describes"):
        server.run(folder, scheme="q4_k_m", rotate=True)

"""Models that mlx-lm or mlx-vlm would compute wrongly as they are released."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from support import mlx_models
from support.command_line import edit_json, warnings
from support.mlx_models import assert_mlx_vlm_raises, distance, logits, vlm_logits
from support.models import families
from support.models.families import family_folder
from support.models.family_table import CONTEXT, FAMILIES, QWEN_3_5, changed, longrope, yarn

LONG = longrope(4096) | {"max_position_embeddings": 131_072}
LONG_FACTORS = LONG["rope_scaling"]["long_factor"]
ALWAYS_LONG = LONG | {"rope_scaling": LONG["rope_scaling"] | {"short_factor": LONG_FACTORS}}
LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def converted(server, scratch, name, **settings):
    """Returns the job, its result in F32, and transformers' logits."""
    source = families.write(name, scratch / "source", changed(FAMILIES[name], **settings))
    job = server.run(source, runtime="mlx", scheme="f32")
    return job, server.download(job, scratch / "result"), families.logits(families.load(source))


@pytest.mark.parametrize(
    ("name", "settings", "end"),
    [
        ("mistral", {}, 16),
        ("mixtral", {"sliding_window": 16, "head_dim": 32}, 16),
        ("qwen2", LATE_WINDOW, 24),
        ("phi3", LONG, 4096),
        ("phi3", LONG | {"sliding_window": 2047}, 2047),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, CONTEXT),
    ],
)
def test_the_context_ends_where_the_result_would_differ(server, tmp_path, name, settings, end):
    job, result, expected = converted(server, tmp_path, name, **settings)
    assert mlx_models.context(result) == end
    assert f"ends at {end} tokens" in warnings(job)["context_shortened"]
    # LongRoPE's gain follows from two whole numbers, and so is off by up to 2e-4.
    for run in (logits, vlm_logits):
        assert distance(run(result)[:, :end], expected[:, :end]) < 5e-4


def test_longrope_with_one_set_of_factors_keeps_its_context(server, tmp_path):
    job, result, expected = converted(server, tmp_path, "phi3", **ALWAYS_LONG)
    assert mlx_models.context(result) == 131_072
    assert "context_shortened" not in warnings(job)
    assert distance(logits(result), expected) < 2e-4


def test_phi3s_linear_rope_is_refused(server, tmp_path):
    source = shutil.copytree(family_folder("phi3"), tmp_path / "source")
    edit_json(source / "config.json", rope_scaling={"rope_type": "linear", "factor": 2.0})
    with pytest.raises(RuntimeError, match="rope_scaling"):
        server.run(source, format="mlx")


def test_mlx_vlm_follows_yarn_in_qwen3_5(server, tmp_path):
    rope = QWEN_3_5["rope_parameters"] | yarn(256)
    _, result, expected = converted(server, tmp_path, "qwen3_5", rope_parameters=rope)
    assert distance(vlm_logits(result), expected) < 2e-4


def test_mlx_vlm_runs_muse_glimmer_with_a_tied_head(server, tmp_path):
    _, result, expected = converted(server, tmp_path, "muse_glimmer", tie_word_embeddings=True)
    assert distance(vlm_logits(result), expected) < 2e-4


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma3_text", {"tie_word_embeddings": False}),
        (
            "qwen3_5",
            {
                "rope_parameters": QWEN_3_5["rope_parameters"]
                | {"rope_type": "linear", "factor": 4.0}
            },
        ),
    ],
)
def test_mlx_vlm_raises_where_only_mlx_lm_is_right(server, tmp_path, name, settings):
    job, result, expected = converted(server, tmp_path, name, **settings)
    assert distance(logits(result), expected) < 2e-4
    assert_mlx_vlm_raises(job, result)


def gemma3_with_head(folder, change):
    shutil.copytree(family_folder("gemma3_text"), folder)
    tensors = load_file(folder / "model.safetensors")
    tensors[HEAD] = tensors[EMBEDDING].clone()
    tensors[HEAD][200] += change
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_a_gemma3_head_that_differs_in_one_row_is_not_tied(server, tmp_path):
    source = gemma3_with_head(tmp_path / "source", 0.5)
    job = server.run(source, runtime="mlx", scheme="f32")
    result = server.download(job, tmp_path / "result")
    assert distance(logits(result), families.logits(families.load(source))) < 2e-4
    assert_mlx_vlm_raises(job, result)


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "int3", "effort": "fast"},
        {"scheme": "nvfp4", "effort": "fast"},
        {"effort": "calibrated", "calibration": "builtin", "calibration_tokens": 256},
    ],
)
def test_gemma3s_copied_head_is_the_same_in_both(server, tmp_path, options):
    job = server.run(gemma3_with_head(tmp_path / "source", 0), runtime="mlx", **options)
    result = server.download(job, tmp_path / "result")
    assert distance(vlm_logits(result), logits(result)) < 1e-4
    again = server.run(job["output_checkpoint_id"], format="mlx", scheme="f32")
    floats = server.download(again, tmp_path / "again")
    assert distance(vlm_logits(floats), logits(floats)) < 1e-4


def test_an_embedding_of_several_chunks_is_copied_whole(server, tmp_path):
    family = changed(FAMILIES["gemma3_text"], hidden_size=2048, intermediate_size=32)
    source = families.write("gemma3_text", tmp_path / "source", family)
    rules = [{"match": EMBEDDING, "scheme": "int4"}]
    job = server.run(source, runtime="mlx", scheme="bf16", rules=rules, effort="fast")
    tensors = load_file(server.download(job, tmp_path / "result") / "model.safetensors")
    for part in ("weight", "scales", "biases"):
        assert tensors[f"lm_head.{part}"].equal(tensors[f"model.embed_tokens.{part}"])

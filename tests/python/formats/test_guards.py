"""Whether or not a job names a runtime, transformers never runs its result with random weights."""

import json
import shutil

import pytest
from transformers import (
    AutoImageProcessor,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
)

from support.command_line import RefusedError, distance, loading, output, quantize, saved, warnings
from support.harness import form
from support.models import families

COMPRESSED = ["--format", "compressed-tensors"]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_is_guarded(folder, report):
    """The error gives the plan's reason."""
    reason = next(it["reason"] for it in report["runtimes"] if it["runtime"] == "transformers")
    with pytest.raises(ValueError, match="random weights") as refusal:
        families.model_class(config_of(folder)).from_pretrained(folder)
    assert reason in str(refusal.value)


def forced(folder):
    return families.model_class(config_of(folder)).from_pretrained(
        folder, transformers_weights=None, output_loading_info=True
    )


@pytest.mark.parametrize(
    ("name", "flags", "code"),
    [
        ("qwen3_moe", "--scheme nvfp4", "experts_need_vllm"),
        ("qwen3_moe", "--rule *.experts.*=keep", "experts_need_vllm"),
        ("qwen4_exp", "--scheme int4", "needs_vllm"),
        ("mamba2", "--scheme int4", "needs_vllm"),
    ],
)
def test_a_result_for_vllm_alone_raises_until_it_is_dequantized(tmp_path, name, flags, code):
    model = families.family_folder(name)
    report = quantize(model, tmp_path / "packed", *COMPRESSED, *flags.split())
    assert code in warnings(report)
    assert_is_guarded(tmp_path / "packed", report)
    report = quantize(tmp_path / "packed", tmp_path / "plain", "--scheme", "bf16")
    assert "transformers" in loading(report)
    assert config_of(tmp_path / "plain") == config_of(model)
    families.load(tmp_path / "plain")


@pytest.mark.parametrize("name", ["granitemoe", "gpt_oss", "gemma4-moe", "qwen3_vl_moe"])
def test_experts_that_transformers_wants_stacked_raise_even_once_dequantized(tmp_path, name):
    report = quantize(families.family_folder(name), tmp_path / "packed", *COMPRESSED)
    assert_is_guarded(tmp_path / "packed", report)
    report = quantize(tmp_path / "packed", tmp_path / "plain", "--scheme", "bf16")
    assert "experts_stay_split" in warnings(report)
    assert_is_guarded(tmp_path / "plain", report)
    assert any("expert" in key for key in forced(tmp_path / "plain")[1]["missing_keys"])


@pytest.mark.parametrize(
    "flags",
    ["fp8_block --activations none", "fp8 --activations none --rule *.0.mlp.experts.*=nvfp4"],
)
def test_a_result_that_nothing_would_load_is_refused(tmp_path, flags):
    model = families.family_folder("qwen3_moe")
    with pytest.raises(RefusedError, match=r"nothing would load.*use scheme=fp8"):
        quantize(model, tmp_path / "out", *COMPRESSED, "--scheme", *flags.split())


def test_a_budget_promises_only_what_holds_for_any_mix(server, tmp_path):
    checkpoint = server.upload(families.family_folder("qwen3_moe"))

    def planned(scheme, **options):
        options |= {"checkpoint_id": checkpoint, "format": "compressed-tensors", "scheme": scheme}
        return server.call("/plans", *form(options))

    sizes = [planned(scheme)["output_bytes"] for scheme in ("int4", "int8")]
    budget = {"target_bytes": (sizes[0] + 3 * sizes[1]) // 4}
    assert loading(planned("int8", **budget)) == {"vllm", "candle"}
    assert planned("mxfp8", **budget)["runtimes"][0]["unsupported_cards"] == ["T4"]
    job = server.run(checkpoint, runtime="transformers", **budget)
    plain = server.download(server.run(job["output_checkpoint_id"], scheme="bf16"), tmp_path / "a")
    families.assert_gives_our_logits(server.download(job, tmp_path / "packed"), plain)


def test_an_untested_architecture_loads_only_when_asked_to(tmp_path):
    original = saved(tmp_path / "model", "helium", head_dim=32)
    report = quantize(tmp_path / "model", tmp_path / "out", *COMPRESSED)
    assert "transformers_weights=None" in warnings(report)["untested_architecture"]
    assert_is_guarded(tmp_path / "out", report)
    model, found = forced(tmp_path / "out")
    assert not any(found.values())
    assert distance(output(model), output(original)) < 0.05


@pytest.mark.parametrize("dropped", ["model.norm.weight", "*.1.mlp.*", "lm_head.weight"])
def test_a_dropped_weight_is_refused_for_vllm_and_guarded_in_floats(tmp_path, dropped):
    saved(tmp_path / "model")
    rule = ["--rule", f"{dropped}=drop"]
    with pytest.raises(RefusedError, match="a rule drops"):
        quantize(tmp_path / "model", tmp_path / "packed", *COMPRESSED, *rule)
    report = quantize(tmp_path / "model", tmp_path / "floats", "--scheme", "f32", *rule)
    assert_is_guarded(tmp_path / "floats", report)
    assert forced(tmp_path / "floats")[1]["missing_keys"]


def test_a_dropped_weight_of_an_unknown_family_is_guarded(tmp_path):
    saved(tmp_path / "model", "cohere")
    flags = [*COMPRESSED, "--rule", "model.norm.weight=drop"]
    report = quantize(tmp_path / "model", tmp_path / "out", *flags)
    assert "dropped_weights" in warnings(report)
    assert_is_guarded(tmp_path / "out", report)


def test_a_dropped_draft_layer_needs_no_guard(tmp_path):
    model = families.family_folder("qwen3_next-mtp")
    report = quantize(model, tmp_path / "out", *COMPRESSED, "--rule", "mtp.*=drop")
    assert {"vllm", "transformers"} <= loading(report)
    AutoModelForCausalLM.from_pretrained(tmp_path / "out")


@pytest.mark.parametrize("flags", [COMPRESSED, ["--scheme", "f32"]], ids=str)
def test_no_image_reaches_a_tower_that_the_result_lacks(tmp_path, flags):
    model = shutil.copytree(families.family_folder("gemma3"), tmp_path / "model")
    settings = {"image_processor_type": "Gemma3ImageProcessor"}
    (model / "preprocessor_config.json").write_text(json.dumps(settings))
    quantize(model, tmp_path / "whole", *flags)
    AutoImageProcessor.from_pretrained(tmp_path / "whole")
    rule = ["--rule", "*{vision_tower,multi_modal_projector}*=drop"]
    assert "tower_missing" in warnings(quantize(model, tmp_path / "text", *flags, *rule))
    for processor in (AutoImageProcessor, AutoProcessor):
        with pytest.raises(OSError, match="preprocessor_config"):
            processor.from_pretrained(tmp_path / "text")
    models = (
        AutoModelForImageTextToText.from_pretrained(tmp_path / it) for it in ("text", "whole")
    )
    assert distance(*map(output, models)) == 0

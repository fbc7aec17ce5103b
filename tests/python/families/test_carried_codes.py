"""A release's codes go into each format that can hold them, and are not rounded again."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from support import command_line, ggml, llama_cpp, mlx_models
from support.command_line import RefusedError, distance, loading, warnings
from support.gguf_families import TEXT
from support.harness import BINARY, run
from support.models import families
from support.models.quantized_releases import inkling_release, release
from support.trained_adapters import trained
from support.vllm_scripts import run_in_vllm

SLOW = pytest.mark.slow


def quantize(model, output, *flags):
    """What is carried over does not depend on the effort, and the least takes the least time."""
    flags += () if "--effort" in flags else ("--effort", "fast")
    return command_line.quantize(model, output, *flags)


def carried(report):
    return {it["name"]: it for it in report["tensors"] if it["reason"] == "carried_over"}


def weight_count(source):
    floats = load_file(source.floats / "model.safetensors")
    return sum(floats[name].numel() for name in source.quantized)


def assert_all_carried(report, source):
    assert sum(np.prod(it["shape"]) for it in carried(report).values()) == weight_count(source)
    assert "rounded_twice" not in warnings(report)


def gguf_values(path):
    tensors = ggml.read(path).items()
    values = {name: gguf.dequantize(it.data, it.tensor_type) for name, it in tensors}
    for name, tensor in tensors:
        if tensor.tensor_type.name == "NVFP4":
            values[name] = (values[name].T * values[name.replace("weight", "scale")]).T
    return values


def float_gguf(source, folder):
    quantize(source.floats, folder / "floats.gguf", "--scheme", "f32")
    return folder / "floats.gguf"


# A zero point's value takes up to 12 bits, and q4_1 stores it in the 11 of an F16.
@pytest.mark.parametrize(
    ("family", "style", "kind", "error"),
    [
        ("deepseek_v3", "kimi_k25", "q4_0", 0),
        ("qwen3_moe", "deepseek_v4", "mxfp4", 0),
        pytest.param("deepseek_v3", "kimi_k3", "mxfp4", 0, marks=SLOW),
        ("llama", "quark", "mxfp4", 0),
        ("llama", "int4_wide", "q4_0", 0),
        ("phi3", "int4", "q4_0", 0),
        ("qwen3_5", "int4", "q4_0", 0),
        ("llama", "int3", "q4_0", 0),
        ("llama", "int5", "q5_0", 0),
        ("llama", "int6_zero_points", "q8_0", 0),
        ("llama", "int4_zero_points", "q4_1", 1e-3),
    ],
)
def test_gguf_holds_the_releases_values(tmp_path, family, style, kind, error):
    source = release(family, style)
    report = quantize(source.folder, tmp_path / "out.gguf")
    assert_all_carried(report, source)
    found, expected = gguf_values(tmp_path / "out.gguf"), gguf_values(float_gguf(source, tmp_path))
    for name, tensor in carried(report).items():
        worst = np.abs(found[name] - expected[name]).max()
        assert worst <= error * np.abs(expected[name]).max()
        assert (tensor["scheme"], tensor["max_abs_error"]) == (kind, pytest.approx(worst, rel=1e-3))


@pytest.mark.parametrize(
    ("family", "style"), [("llama", "nvfp4"), ("qwen3_moe", "modelopt_unshared")]
)
def test_gguf_holds_nvfp4_beside_its_global_scales_and_reads_it_back(tmp_path, family, style):
    source, flags = release(family, style), ["--format", "gguf", "--scheme", "f32"]
    report = quantize(source.folder, tmp_path / "out.gguf")
    assert_all_carried(report, source)
    assert loading(report) & {"llama.cpp", "ollama"} == {"llama.cpp"}
    quantize(tmp_path / "out.gguf", tmp_path / "decoded.gguf", *flags)
    expected = gguf_values(float_gguf(source, tmp_path))
    found, decoded = (gguf_values(tmp_path / it) for it in ("out.gguf", "decoded.gguf"))
    assert decoded.keys() == expected.keys()
    for name, tensor in carried(report).items():
        assert (tensor["scheme"], tensor["relative_error"] < 3e-7) == ("nvfp4", True)
        np.testing.assert_allclose(found[name], expected[name], rtol=3e-7, atol=0)
        np.testing.assert_allclose(decoded[name], expected[name], rtol=3e-7, atol=0)
    assert not carried(quantize(source.folder, tmp_path / "ollama", "--runtime", "ollama"))


@pytest.mark.parametrize(
    ("family", "style"),
    [
        ("deepseek_v3", "kimi_k25"),
        ("qwen3_moe", "modelopt_unshared"),
        pytest.param("deepseek_v3", "nvfp4", marks=SLOW),
        pytest.param("llama", "nvfp4", marks=SLOW),
        pytest.param("qwen3_5_moe", "modelopt_unshared", marks=SLOW),
        pytest.param("llama", "quark", marks=SLOW),
        pytest.param("qwen3_moe", "int4_zero_points", marks=SLOW),
        pytest.param("qwen3_moe", "modelopt_mixed", marks=SLOW),
        pytest.param("qwen3_5", "int4", marks=SLOW),
    ],
)
def test_llama_cpp_gives_the_releases_logits(tmp_path, family, style):
    """llama.cpp rounds activations to 8 bits, so the decoded model in q8_0 is the control."""
    source = release(family, style)
    expected = families.logits(families.load(source.floats)).numpy()

    def error(folder):
        path = tmp_path / f"{folder.name}.gguf"
        quantize(folder, path, "--scheme", "q8_0", "--carry-over", "true")
        differences = np.linalg.norm(llama_cpp.logits(path, families.TOKENS) - expected, axis=-1)
        # The median leaves out the few tokens that the rounding sends to another expert.
        return np.median(differences / np.linalg.norm(expected, axis=-1))

    found, control = error(source.folder), error(source.floats)
    print(f"{family}, {style}: {found:.4f}, and {control:.4f} for the control")
    assert found < 1.1 * control


@SLOW
def test_llama_cpps_converter_decodes_the_same_values(tmp_path):
    kimi = shutil.copytree(release("deepseek_v3", "kimi_k25").folder, tmp_path / "kimi")
    llama_cpp.convert([kimi, inkling_release(tmp_path / "inkling")], tmp_path)
    for name, scheme in [("kimi", "q8_0"), ("inkling", "f32")]:
        quantize(
            tmp_path / name, tmp_path / f"our-{name}.gguf", "--format", "gguf", "--scheme", scheme
        )
        found, expected = (gguf_values(tmp_path / f"{it}{name}.gguf") for it in ("our-", ""))
        experts = [key for key in expected if key.endswith("_exps.weight")]
        assert experts
        for key in experts:
            np.testing.assert_allclose(found[key], expected[key], rtol=3e-7, atol=0)


def test_a_gguf_files_own_mxfp4_is_carried_over(tmp_path):
    source = release("qwen3_moe", "kimi_k3")
    quantize(source.folder, tmp_path / "first.gguf", "--rule", "*=keep")
    report = quantize(tmp_path / "first.gguf", tmp_path / "second.gguf")
    first, second = ggml.read(tmp_path / "first.gguf"), ggml.read(tmp_path / "second.gguf")
    assert_all_carried(report, source)
    for name in carried(report):
        np.testing.assert_array_equal(second[name].data, first[name].data)


@pytest.mark.parametrize(("runtime", "scheme"), [("llama.cpp", "q8_0"), ("mlx", "int8")])
def test_a_matrix_that_is_stored_transposed_takes_8_bits(tmp_path, runtime, scheme):
    report = quantize(release("deepseek_v3", "int4").folder, tmp_path / "out", "--runtime", runtime)
    keys = [it for it in report["tensors"] if re.search("attn_k_b|embed_q", it["name"])]
    assert {(it["reason"], it["scheme"]) for it in keys} == {("regrouped", scheme)}
    assert "rounded_twice" not in warnings(report)


@pytest.mark.parametrize(
    ("style", "flags", "scheme"),
    [
        ("kimi_k25", [], "int4"),
        ("int4_wide", [], "int4"),
        ("int3", [], "int3"),
        ("deepseek_v4", [], "mxfp4"),
        ("minimax_m3", ["--scheme", "mxfp8"], "mxfp8"),
        ("int8", ["--scheme", "int8"], "int8"),
    ],
)
def test_mlx_lm_computes_with_the_releases_values(tmp_path, style, flags, scheme):
    source = release("qwen3_moe", style)
    others = ["*embed_tokens*", "lm_head*"] + ["*self_attn*"] * (
        style in ("kimi_k25", "deepseek_v4")
    )
    rules = [part for pattern in others for part in ("--rule", f"{pattern}=keep")]
    report = quantize(source.folder, tmp_path / "out", "--runtime", "mlx", *flags, *rules)
    assert_all_carried(report, source)
    assert {(it["scheme"], it["max_abs_error"]) for it in carried(report).values()} == {(scheme, 0)}
    expected = families.logits(families.load(source.floats))
    assert mlx_models.distance(mlx_models.logits(tmp_path / "out"), expected) < 1e-4


@pytest.mark.parametrize(
    ("style", "flags", "like"),
    [
        ("int4", [], "int4"),
        ("int4_wide", ["--scheme", "int4"], "int4_wide"),
        ("int4_zero_points", [], "int4_zero_points"),
        ("int5", [], "int5"),
        ("int8", [], "int8"),
        ("nvfp4", [], "nvfp4"),
        ("modelopt", [], "nvfp4"),
        ("quark", [], "mxfp4"),
        ("minimax_m3", ["--scheme", "mxfp8"], "mxfp8"),
    ],
)
def test_compressed_tensors_gets_the_arrays_that_its_library_writes(tmp_path, style, flags, like):
    source = release("llama", style)
    report = quantize(source.folder, tmp_path / "out", "--runtime", "transformers", *flags)
    assert_all_carried(report, source)
    found = load_file(tmp_path / "out/model.safetensors")
    expected = load_file(release("llama", like).folder / "model.safetensors")
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        tolerance = 3e-7 if name.endswith("global_scale") else 0
        torch.testing.assert_close(found[name].double(), array.double(), rtol=tolerance, atol=0)
    families.assert_gives_our_logits(tmp_path / "out", source.floats)


def test_fp8_keeps_scales_in_f32_and_loads(tmp_path):
    source = release("llama", "modelopt_mixed")
    report = quantize(
        source.folder, tmp_path / "out", "--runtime", "transformers", "--scheme", "fp8"
    )
    assert {(it["scheme"], it["max_abs_error"]) for it in carried(report).values()} == {("fp8", 0)}
    quantize(tmp_path / "out", tmp_path / "plain", "--scheme", "f32")
    families.assert_gives_our_logits(tmp_path / "out", tmp_path / "plain")


@SLOW
@pytest.mark.parametrize(("runtime", "is_kept"), [("transformers", True), ("vllm", False)])
def test_fp8_tiles_keep_their_scales_unless_vllm_would_round_them(tmp_path, runtime, is_kept):
    torch.manual_seed(0)
    wide = {"hidden_size": 256, "num_key_value_heads": 4, "intermediate_size": 384}
    families.default_model("llama", **wide).save_pretrained(tmp_path / "floats")
    flags = ["--scheme", "fp8_block", "--runtime"]
    quantize(tmp_path / "floats", tmp_path / "in", *flags, "transformers")
    report = quantize(tmp_path / "in", tmp_path / "out", *flags, runtime)
    weights = [(tmp_path / it / "model.safetensors").read_bytes() for it in ("in", "out")]
    assert (weights[0] == weights[1], bool(carried(report))) == (is_kept, is_kept)


@pytest.mark.parametrize("style", ["kimi_k25", "int4_zero_points", "modelopt", "deepseek_v4"])
def test_a_job_without_options_neither_grows_nor_changes_the_codes(tmp_path, style):
    source = release("qwen3_moe", style)
    report = quantize(source.folder, tmp_path / "out")
    assert_all_carried(report, source)
    assert report["summary"]["output_bytes"] < report["summary"]["original_bytes"]
    for name, folder in [("before", source.folder), ("after", tmp_path / "out")]:
        quantize(folder, tmp_path / name, "--scheme", "f32")
    before, after = (load_file(tmp_path / it / "model.safetensors") for it in ("before", "after"))
    assert all(torch.equal(before[name], after[name]) for name in source.quantized)


def test_matrices_that_vllm_fuses_get_one_global_scale(tmp_path):
    source = release("llama", "modelopt_unshared")
    report = quantize(source.folder, tmp_path / "out", "--runtime", "vllm", "--effort", "search")
    modules = {name.split(".")[-2] for name in carried(report)}
    assert modules >= {"o_proj", "down_proj"}
    assert modules.isdisjoint({"q_proj", "k_proj", "v_proj"})
    assert "rounded_twice" in warnings(report)
    rescaled = [it for it in report["tensors"] if it["reason"] == "shared_scale"]
    print("errors", sorted(round(it["relative_error"], 4) for it in rescaled))
    assert len(rescaled) + len(carried(report)) == len(source.quantized)
    # Rounding floats to nvfp4 costs over 0.08.
    assert all(it["scheme"] == "nvfp4" and it["relative_error"] < 0.05 for it in rescaled)
    arrays = load_file(tmp_path / "out/model.safetensors")
    for layer in range(2):
        for fused in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
            names = [f"model.layers.{layer}.{it}_proj.weight_global_scale" for it in fused]
            assert len({float(arrays[name]) for name in names}) == 1


def test_codes_that_the_runtime_would_not_load_give_way_to_the_scheme(tmp_path):
    source, flags = release("qwen3_moe", "modelopt").folder, ["--runtime", "transformers"]
    report = quantize(source, tmp_path / "out", *flags)
    assert {it["scheme"] for it in report["tensors"]} == {None, "int8"}
    assert "cannot load experts" in warnings(report)["not_carried_over"]
    with pytest.raises(RefusedError, match="cannot load experts"):
        quantize(source, tmp_path / "strict", *flags, "--strict")


@pytest.mark.parametrize(
    ("flags", "scheme", "is_carried"),
    [
        ("--scheme q8_0", "q4_0", True),
        ("--scheme q8_0 --rule *_exps.weight=q8_0", "q8_0", False),
        ("--scheme q2_k --rule *_exps.weight=iq4_nl", "iq4_nl", False),
        ("--scheme q2_k --carry-over true", "q4_0", True),
        ("--runtime vllm --scheme int8", "int8", False),
        ("--runtime vllm --scheme int8 --carry-over true", "int4", True),
        ("--runtime vllm --carry-over false", "int8", False),
        ("--runtime mlx --group-size 64", "int4", False),
    ],
)
def test_what_a_job_asks_for_comes_first(flags, scheme, is_carried):
    source = release("qwen3_moe", "kimi_k25").folder
    plan = json.loads(run(BINARY, "plan", source, "--json", *flags.split()))
    experts = [
        it
        for it in plan["tensors"]
        if re.search(r"(exps|experts|switch).*gate|gate_exps", it["name"])
    ]
    assert {(it["scheme"], it["reason"] == "carried_over") for it in experts} == {
        (scheme, is_carried)
    }
    assert ("rounded_twice" in warnings(plan)) == (not is_carried and "8" not in scheme)


def test_a_server_tells_a_named_scheme_from_its_default(server):
    checkpoint = server.upload(release("qwen3_moe", "kimi_k25").folder)
    for _ in range(2):
        named = server.run(checkpoint, runtime="vllm", scheme="int8", effort="fast", cache=True)
        usual = server.run(checkpoint, runtime="vllm", effort="fast", cache=True)
        assert not carried(server.report(named))
        assert carried(server.report(usual))


CALIBRATED = ["--effort", "calibrated", "--calibration", "builtin", "--calibration-tokens", "256"]


@pytest.mark.parametrize(
    ("style", "flags"),
    [
        ("kimi_k25", "--runtime llama.cpp"),
        pytest.param("int4", "--runtime llama.cpp", marks=SLOW),
        pytest.param("modelopt_mixed", "--runtime llama.cpp", marks=SLOW),
        pytest.param("kimi_k3", "--runtime mlx", marks=SLOW),
        pytest.param("int4", "--runtime vllm", marks=SLOW),
        pytest.param("modelopt_mixed", "--runtime vllm --scheme nvfp4", marks=SLOW),
        pytest.param("modelopt", "--runtime vllm --scheme nvfp4 --activations dynamic", marks=SLOW),
    ],
)
def test_calibration_leaves_carried_codes_alone(tmp_path, style, flags):
    source = release("qwen3_moe", style)
    (tmp_path / "text").write_text(TEXT[:600])
    flags = [*flags.split(), *CALIBRATED, "--evaluation-text", tmp_path / "text"]
    report = quantize(source.folder, tmp_path / "out", *flags)
    assert len(carried(report)) >= 6
    assert all(it["relative_error"] < 3e-7 for it in carried(report).values())
    assert report["calibration"]["tokens"] == 256
    assert report["model_quality"]["kl_divergence"] < 0.1


@pytest.mark.parametrize("runtime", ["vllm", pytest.param("llama.cpp", marks=SLOW)])
def test_a_budget_spends_nothing_on_widening_a_releases_codes(tmp_path, runtime):
    source = release("llama", "int4")
    roomy = quantize(source.folder, tmp_path / "out", "--runtime", runtime, "--target-bytes", "1GB")
    assert_all_carried(roomy, source)
    assert {it["max_abs_error"] for it in carried(roomy).values()} == {0}


@SLOW
def test_an_adapter_is_not_lost_among_carried_codes(tmp_path):
    source = release("llama", "int4")
    model = trained(families.load(source.floats))
    model.save_pretrained(tmp_path / "adapter")
    flags = ["--adapter", tmp_path / "adapter", "--runtime", "transformers"]
    quantize(source.folder, tmp_path / "out", *flags)
    found, _ = families.loaded_logits(tmp_path / "out")
    expected, base = families.logits(model), families.logits(families.load(source.floats))
    assert distance(found, expected) < 0.3 * distance(base, expected)


@SLOW
def test_vllms_loader_takes_every_carried_weight(tmp_path):
    cases = [("deepseek_v3", "kimi_k25"), ("llama", "modelopt"), ("llama", "int4_zero_points")]
    cases += [("qwen3_moe", "kimi_k3"), ("qwen3_moe", "modelopt_mixed"), ("mistral3", "nested")]
    folders = [tmp_path / style for _, style in cases]
    for case, folder in zip(cases, folders, strict=True):
        assert carried(quantize(release(*case).folder, folder, "--runtime", "vllm"))
    verdicts = run_in_vllm("vllm_loader.py", *folders)
    assert [verdict["whole"] for verdict in verdicts] == [True] * len(cases), verdicts

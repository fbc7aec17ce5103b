"""compressed-tensors results against the functions with which vLLM reads them.

vLLM needs a GPU to import, so those functions are taken from the source in its wheel, which
QUANTD_TEST_VLLM_WHEEL names.
"""

import ast
import json
import os
import re
import zipfile
from fnmatch import fnmatch
from types import MappingProxyType

import pytest
from safetensors.torch import load_file

from support.models.families import default_model

QUANTIZATION = "vllm/model_executor/layers/quantization"


def source(path):
    with zipfile.ZipFile(os.environ["QUANTD_TEST_VLLM_WHEEL"]) as wheel:
        return ast.parse(wheel.read(path))


@pytest.fixture(scope="module")
def vllm():
    names = {"re": re, "fnmatch": fnmatch, "MappingProxyType": MappingProxyType}
    for path in ("utils/config_utils.py", "compressed_tensors/utils.py"):
        body = source(f"{QUANTIZATION}/{path}").body
        functions = "\n".join(ast.unparse(n) for n in body if isinstance(n, ast.FunctionDef))
        exec(f"from __future__ import annotations\n{functions}", names)
    assignments = ast.walk(source("vllm/model_executor/models/llama.py"))
    names["fused"] = next(
        ast.literal_eval(node.value)
        for node in assignments
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "packed_modules_mapping"
    )
    return names


def run(server, tmp_path, family, **options):
    default_model(family).save_pretrained(tmp_path / "input", max_shard_size="60KB")
    job = server.run(tmp_path / "input", format="compressed-tensors", **options)
    folder = server.download(job, tmp_path / "output")
    shards = [load_file(shard) for shard in folder.glob("*.safetensors")]
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    return config, {name: tensor for shard in shards for name, tensor in shard.items()}


def group_in_vllm(vllm, config, layer):
    if vllm["should_ignore_layer"](layer, config["ignore"], vllm["fused"]):
        return None
    groups = {t: group for group in config["config_groups"].values() for t in group["targets"]}
    module = type("ColumnParallelLinear", (), {})()
    return groups[vllm["find_matched_target"](layer, module, groups, vllm["fused"])]


def test_vllm_gives_each_fused_layer_the_scheme_that_its_parts_are_stored_in(
    server, vllm, tmp_path
):
    rules = [
        {"match": "*.0.self_attn.[qkv]_proj.weight", "scheme": "int8"},
        {"match": "*.1.self_attn.[qkv]_proj.weight", "scheme": "keep"},
        {"match": "*.1.mlp.{gate,up}_proj.weight", "scheme": "int2"},
    ]
    config, tensors = run(server, tmp_path, "llama", scheme="int4", rules=rules)
    found = []
    for layer in ("model.layers.0", "model.layers.1"):
        for parent, fused in (("self_attn", "qkv_proj"), ("mlp", "gate_up_proj")):
            group = group_in_vllm(vllm, config, f"{layer}.{parent}.{fused}")
            found.append(group and group["weights"]["num_bits"])
            for part in vllm["fused"][fused]:
                packed = tensors.get(f"{layer}.{parent}.{part}.weight_packed")
                assert found[-1] == (None if packed is None else packed.shape[1] * 32 // 128)
    assert found == [8, 4, None, 2]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_parts_of_a_fused_layer_share_their_global_scale_across_shards(
    server, vllm, tmp_path, family
):
    config, tensors = run(server, tmp_path, family, scheme="nvfp4")
    scales = {name: float(t) for name, t in tensors.items() if name.endswith("global_scale")}
    checked = 0
    for first, *others in vllm["fused"].values():
        for name in [name for name in scales if f".{first}." in name]:
            assert {scales[name.replace(first, other)] for other in others} == {scales[name]}
            checked += 1
    assert checked == (4 if family == "llama" else 8) < len(set(scales.values()))
    if family == "qwen3_moe":
        assert group_in_vllm(vllm, config, "model.layers.0.mlp.gate") is None
        assert group_in_vllm(vllm, config, "model.layers.0.mlp.experts.0.gate_proj") is not None


def test_what_vllm_would_reject_is_refused(server, vllm, tmp_path):
    with pytest.raises(ValueError, match="same scheme"):
        group_in_vllm(vllm, {"ignore": ["layer.k_proj"]}, "layer.qkv_proj")
    with pytest.raises(RuntimeError, match="mixed_siblings"):
        run(server, tmp_path, "llama", rules=[{"match": "*.k_proj.*", "scheme": "keep"}])

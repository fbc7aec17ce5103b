"""Plans at the sizes of released models, whose kernels vLLM is to choose."""

import json
import subprocess
from typing import NamedTuple

from support.harness import BINARY
from support.models.released_models import RELEASED, settings_of, write_shallow


class Case(NamedTuple):
    model: str
    flags: str = ""

    def __str__(self):
        return f"{self.model} {self.flags}".strip()


# vLLM loads no result of these families.
UNSERVED = ["inkling2", "inkling2_loop", "qwen4"]
MODELS = {name: settings_of(name) for name in RELEASED if name not in ["qwen3_moe-fp8", *UNSERVED]}
# This configuration was found without its tower, and vLLM wants one.
MODELS["gemma4"]["vision_config"] = MODELS["gemma4-moe"]["vision_config"]
# A result states this default, which vLLM lacks.
MODELS["qwen4_moe"]["text_config"]["output_gate_type"] = "silu"
# No release of this family was found, so it is Granite 3.1 with the shared expert of Granite 4.
MODELS["granitemoeshared"] = MODELS["granitemoe"] | {
    "model_type": "granitemoeshared",
    "architectures": ["GraniteMoeSharedForCausalLM"],
    "shared_intermediate_size": MODELS["granitemoehybrid"]["shared_intermediate_size"],
}

DEFAULTS = [Case(name) for name in MODELS]
USUAL = [Case(name, f"--scheme {scheme}") for name in MODELS for scheme in ("int4", "fp8", "nvfp4")]

# No group longer than 64 divides the released width of 2,880.
MODELS["gpt_oss-wide"] = MODELS["gpt_oss"] | {"hidden_size": 3072, "intermediate_size": 3072}

WIDTHS = (2, 3, 4, 5, 6, 8)
GROUPS = (8, 16, 32, 64, 128, 256)
ASYMMETRIC = " --symmetric false"
FLOATS = [
    f"--scheme {scheme} --activations {activations}"
    for scheme in ("fp8", "fp8_block", "nvfp4", "mxfp4", "mxfp8")
    for activations in ("none", "dynamic")
]
UNGROUPED = [*FLOATS, "--scheme int8 --activations dynamic"]
STATIC = "--scheme fp8 --activations static"
ONLY_EXPERTS = " --rule *self_attn*=keep"


def grouped(groups):
    return [f"--scheme int{bits} --group-size {group}" for bits in WIDTHS for group in groups]


def with_zero_points(schemes):
    return [*schemes, *(scheme + ASYMMETRIC for scheme in schemes)]


# Each of these quantizes one kind of layer in one way, and so gives one entry of the table.
PROBES = {
    "dense": [
        Case("llama", flags)
        for flags in [*with_zero_points(["--scheme int8", *grouped(GROUPS)]), *UNGROUPED, STATIC]
    ],
    "experts": [
        Case("qwen3_moe", flags + ONLY_EXPERTS)
        for flags in [*with_zero_points(grouped(GROUPS)), *UNGROUPED]
    ],
    "biased_experts": [
        Case(name, flags + ONLY_EXPERTS)
        for name, groups in [("gpt_oss", GROUPS[:4]), ("gpt_oss-wide", GROUPS[4:])]
        for flags in grouped(groups)
    ],
}
CACHE = Case("llama", "--kv-cache fp8")

# Widths that 128 does not divide, and experts with no gate or with GELU, have other kernels.
ODD = ["--scheme int3", "--scheme int4" + ASYMMETRIC, "--scheme int8" + ASYMMETRIC]
ODD += ["--scheme mxfp4", "--scheme mxfp8", "--scheme int8 --activations dynamic"]
OTHERS = [
    Case(name, flags) for name in ("llama-narrow", "nemotron_h", "gemma4-moe") for flags in ODD
]
OTHERS += [Case(name, "--scheme fp8_block") for name in ("llama-narrow", "deepseek_v3")]
OTHERS += [Case("qwen3_moe", STATIC), Case("gpt_oss", "--tensor-parallel 2")]
OTHERS += [Case("llama-narrow", "--scheme int4 --rule *.mlp.*=int8")]

CASES = [*DEFAULTS, *USUAL, *(case for cases in PROBES.values() for case in cases), CACHE, *OTHERS]


def plan(case, scratch):
    """Returns the plan, and the `config.json` that its result would have."""
    is_run = "static" in case.flags or "kv-cache" in case.flags
    is_run |= "nvfp4 --activations dynamic" in case.flags
    folder = scratch / f"{case.model}-{is_run}"
    if not folder.exists():
        write_shallow(MODELS[case.model], folder, has_tokenizer=is_run)
    flags = ["--format", "compressed-tensors", "--effort", "fast", *case.flags.split()]
    done = subprocess.run([BINARY, "plan", folder, "--json", *flags], capture_output=True)
    assert done.stdout, done.stderr
    planned = json.loads(done.stdout)
    config = json.loads((folder / "config.json").read_text())
    return planned, config | {"quantization_config": planned["quantization_config"]}

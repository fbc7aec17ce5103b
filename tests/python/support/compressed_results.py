"""compressed-tensors results of the tiny models."""

from support.models.families import family_folder
from support.models.family_table import FAMILIES

# These variants have the same tensors as their family's first model.
ALIKE = ("-verbatim", "-short", "-query_scalar", "-sparse", "-wide_ngrams", "-groups")
# No loader would read these families in this format, so quantd refuses it.
REFUSED = ["inkling2", "inkling2_loop"]
MODELS = [name for name in FAMILIES if not name.endswith(ALIKE) and name not in REFUSED]
SCHEMES = {scheme: {"scheme": scheme} for scheme in ("int4", "fp8", "nvfp4")}
# Two groups, which have to find their layers by name, and layers that have to be ignored.
SCHEMES["mixed"] = {
    "scheme": "int4",
    "rules": [
        {"match": "*{model,backbone}.layers.[01].*.{o,out}_proj.weight", "scheme": "keep"},
        {"match": "*{model,backbone}.layers.*.{[qkv],qkv,q_b,in}_proj.weight", "scheme": "int8"},
    ],
}
# Loaders treat experts by their scheme, and alike in all families.
OTHER_SCHEMES = {
    "int8": {"scheme": "int8"},
    "w8a8": {"scheme": "int8", "activations": "dynamic"},
    "int4_asymmetric": {"scheme": "int4", "symmetric": False},
    "int2": {"scheme": "int2"},
    "int3": {"scheme": "int3"},
    "int5": {"scheme": "int5"},
    "int6": {"scheme": "int6"},
    "int5_asymmetric": {"scheme": "int5", "symmetric": False},
    "fp8_weights": {"scheme": "fp8", "activations": "none"},
    "fp8_block": {"scheme": "fp8_block"},
    "mxfp4": {"scheme": "mxfp4"},
    "mxfp8": {"scheme": "mxfp8"},
}
ONLY_STACKED = ["gemma4-moe", "gpt_oss", "granitemoehybrid", "qwen3_vl_moe"]
ONLY_STACKED += ["granitemoe", "granitemoeshared"]
KEPT_EXPERTS = {
    "scheme": "int4",
    "rules": [{"match": "*{.experts.,block_sparse_moe.}*", "scheme": "keep"}],
}
OPTIONS = SCHEMES | OTHER_SCHEMES | {"kept_experts": KEPT_EXPERTS}
OPTIONS["fp8_kept_experts"] = KEPT_EXPERTS | {"scheme": "fp8"}
# Their scales come from a text.
SERVED = {
    "w4a4": {"scheme": "nvfp4", "activations": "dynamic"},
    "static": {"scheme": "fp8", "activations": "static", "kv_cache": "fp8"},
}
OPTIONS |= {name: options | {"calibration_tokens": 256} for name, options in SERVED.items()}
SERVED_MODELS = ["llama", "qwen3", "qwen3_moe", "mixtral", "gemma3", "phi3", "qwen3_5"]
SERVED_MODELS += ["qwen3_moe-dense_layer", "granitemoehybrid-dense"]
SERVED_CASES = [(name, scheme) for name in SERVED_MODELS for scheme in SERVED] + [("lfm2", "w4a4")]
CASES = [(name, scheme) for name in MODELS for scheme in SCHEMES]
CASES += [("qwen3_moe", scheme) for scheme in OTHER_SCHEMES]
CASES += [(name, "kept_experts") for name in [*ONLY_STACKED, "mixtral"]]
CASES += [
    ("gpt_oss", "int8"),
    ("granitemoe", "int8"),
    ("llama", "int3"),
    ("llama", "int5_asymmetric"),
    ("mixtral", "fp8_kept_experts"),
]


def quantize(server, name, scheme):
    options = {"format": "compressed-tensors", "effort": "fast"} | OPTIONS[scheme]
    return server.run(family_folder(name), **options)


def warnings(job):
    return {warning["code"] for warning in job["warnings"]}

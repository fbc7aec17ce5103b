"""Which matrices llama.cpp multiplies by a `.scale` tensor, as NVFP4 needs.

It loads such a tensor for any model, but each architecture's graph decides whether to use it.
"""

import re

import gguf
import numpy as np
import pytest

from support import ggml, llama_cpp, tested
from support.gguf_families import CONVERTED
from support.models import families

# llama.cpp refuses a file with a scale for any other matrix.
LOADED = r"attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?|ssm_(in|out)"
VARIANTS = ["gemma4-moe", "granitemoehybrid-dense", "nemotron_h-latent", "nemotron_h-dense"]


def kind_of(name):
    match = re.fullmatch(rf"blk\.\d+\.({LOADED})\.weight", name)
    return match and match[1]


def with_scales(source, path, kinds):
    """Writes the same model, with a power of two taken out of each matrix of these kinds."""
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(path, "")
    for key, field in reader.fields.items():
        if not key.startswith("GGUF."):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        values = tensor.data
        if kind_of(tensor.name) in kinds:
            scales = np.float32(2) ** (np.arange(len(values) if values.ndim == 3 else 1) % 3 + 1)
            writer.add_tensor(tensor.name.replace("weight", "scale"), scales.astype(np.float32))
            values = (values.T / scales).T.astype(np.float32)
        writer.add_tensor(tensor.name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def scaled_kinds(source, path):
    """Returns the kinds of matrices that the model has, and those whose scales are applied."""
    names = ggml.read(source)
    kinds = {kind_of(name) for name in names} - {None}
    # Gemma 4's experts have a scale of their own under that name.
    taken = {kind_of(name.replace("scale", "weight")) for name in names if name.endswith(".scale")}
    expected = llama_cpp.logits(source, families.TOKENS)

    def applies(chosen):
        try:
            found = llama_cpp.logits(with_scales(source, path, chosen), families.TOKENS)
        except AssertionError:
            return False
        return np.allclose(found, expected, rtol=0, atol=1e-5 * expected.std())

    free = kinds - taken
    return kinds, free if applies(free) else {kind for kind in free if applies({kind})}


@pytest.mark.slow
def test_the_table_lists_the_matrices_whose_scale_is_applied(f32, tmp_path):
    applied, ignored = {}, {}
    for name in [name for name in CONVERTED if "-" not in name] + VARIANTS:
        for model_type in tested.language_types(name) & tested.listed("llama.cpp"):
            kinds, scaled = scaled_kinds(f32(name)[0], tmp_path / "scaled.gguf")
            applied.setdefault(model_type, set()).update(scaled)
            ignored.setdefault(model_type, set()).update(kinds - scaled)
    seen = {key: sorted(applied[key] - ignored[key]) for key in sorted(applied)}
    tested.hold_section("global_scales", {key: kinds for key, kinds in seen.items() if kinds})

"""Float GGUF files, run as the folders are that they were made of."""

import shutil

import gguf
import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from support import ggml
from support.gguf_families import COMPARED, CONVERTED, TEXT, VARIANTS, family_folder
from support.marks import mostly_slow, slow_except, variants_slow

# quantd does not run the files of these families, and Mistral's has no sliding window.
UNREAD = ("qwen4", "inkling2")
OURS = [
    name for name in [*CONVERTED, *VARIANTS] if not name.startswith(UNREAD) and name != "mistral"
]
THEIRS = [name for name in COMPARED if name in OURS]
EVALUATE = dict(scheme="q8_0", evaluate=True, evaluation_text=TEXT, sequence_length=48)


def quality(server, source, name):
    # An indexer that keeps only 16 tokens ends the sequences there.
    options = EVALUATE | ({"sequence_length": 16} if name.endswith("-sparse") else {})
    return server.report(server.run(source, **options))["model_quality"]


def assert_alike(found, expected):
    assert found["tokens"] == expected["tokens"]
    assert found["original_perplexity"] == pytest.approx(expected["original_perplexity"], rel=1e-4)


@pytest.mark.parametrize("name", variants_slow(OURS))
def test_our_file_has_the_folders_perplexity(server, f32, tmp_path, name):
    folder = family_folder(name)
    if name.startswith("gemma4"):
        # Gemma 4's GGUF file begins each text with this token, as the released tokenizers do.
        folder = shutil.copytree(folder, tmp_path / "folder")
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        first = [(tokenizer.id_to_token(1), 1)]
        tokenizer.post_processor = TemplateProcessing(f"{first[0][0]} $A", special_tokens=first)
        tokenizer.save(str(folder / "tokenizer.json"))
    assert_alike(quality(server, f32(name)[0], name), quality(server, folder, name))


@pytest.mark.parametrize("name", mostly_slow(THEIRS))
def test_the_converters_file_has_the_folders_perplexity(server, references, tmp_path, name):
    # The converter was told a splitter's name that is not this tokenizer's.
    (tmp_path / "model.gguf").symlink_to(references[name])
    (tmp_path / "tokenizer.json").symlink_to(family_folder(name) / "tokenizer.json")
    assert_alike(quality(server, tmp_path, name), quality(server, family_folder(name), name))


@pytest.mark.parametrize(
    "name", slow_except(["llama", "qwen3_5_moe", "deepseek_v3", "gemma4-moe"], "llama")
)
def test_calibrating_a_file_does_as_well_as_calibrating_its_folder(server, f32, name):
    def divergence(source, effort):
        job = server.run(source, **EVALUATE | dict(scheme="q4_0", effort=effort))
        return server.report(job)["model_quality"]["kl_divergence"]

    found = divergence(f32(name)[0], "calibrated")
    assert found == pytest.approx(divergence(family_folder(name), "calibrated"), rel=0.1)
    assert found < divergence(f32(name)[0], "search")


def rewritten(source, path, settings, tensors):
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(path, "llama")
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for key, value in settings.items():
        writer.add_float32(key, value)
    for name, tensor in ggml.read(source).items():
        if tensors.get(name, name):
            writer.add_tensor(tensors.get(name, name), tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"llama.attention.clamp_kqv": 8.0}, {}, "`llama.attention.clamp_kqv`"),
        ({}, {"blk.1.ffn_up.weight": None}, "lacks `blk.1.ffn_up.weight`"),
        ({}, {"output.weight": "blk.0.attn_q_norm.weight"}, "no place for `blk.0.attn_q_norm"),
    ],
)
def test_a_file_of_another_model_is_not_run_but_still_quantized(
    server, f32, tmp_path, settings, tensors, cause
):
    path = rewritten(f32("mistral")[0], tmp_path / "model.gguf", settings, tensors)
    with pytest.raises(RuntimeError, match=cause):
        server.run(path, **EVALUATE)
    assert server.run(path, scheme="q8_0")["state"] == "succeeded"

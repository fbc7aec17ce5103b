"""Whole GGUF models against llama.cpp's converter, quantizer, tokenizer and runtime."""

import os
import re
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
import sentencepiece
from transformers import AutoTokenizer

from support import ggml
from support.gguf_files import TEXT, convert, metadata, run, save_tiny, tokenize
from support.harness import BINARY, ROOT, SMOLLM2, model_folder

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 1024,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 4.0,
    "original_max_position_embeddings": 8192,
}
# The family, whether its vocabulary is SentencePiece's, and its settings.
TINY = {
    "llama3": ("llama", False, {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "llama2": ("llama", True, {"attention_bias": True}),
    "mistral": ("mistral", True, {"sliding_window": None}),
    "qwen2": ("qwen2", True, {"head_dim": 32, "rope_parameters": YARN}),
    "qwen3": ("qwen3", False, {}),
    "gemma3": ("gemma3_text", True, {"query_pre_attn_scalar": 64, "num_hidden_layers": 6}),
}


def reference(source, path):
    script = os.path.join(os.environ["QUANTD_TEST_LLAMA_SOURCE"], "convert_hf_to_gguf.py")
    run(sys.executable, script, source, "--outfile", path, "--outtype", "bf16")
    return path


def assert_matches_reference(ours, theirs):
    our_keys, their_keys = metadata(ours), metadata(theirs)
    descriptive = re.compile(r"general\.(?!architecture|file_type|type|quantization_version)")
    for key, value in their_keys.items():
        assert descriptive.match(key) or our_keys.get(key) == value, key
    our_tensors, their_tensors = ggml.read(ours), ggml.read(theirs)
    assert our_tensors.keys() == their_tensors.keys()
    for name, expected in their_tensors.items():
        found = our_tensors[name]
        assert (found.tensor_type, list(found.shape)) == (
            expected.tensor_type,
            list(expected.shape),
        )
        # The converter works the rope's factors out in F32.
        tolerance = 1e-5 if name == "rope_freqs.weight" else 0
        np.testing.assert_allclose(found.data, expected.data, rtol=tolerance, err_msg=name)


@pytest.mark.parametrize("case", TINY)
@pytest.mark.slow
def test_each_family_matches_the_reference_converter_and_runs(server, tmp_path, case):
    source = save_tiny(tmp_path / "input", *TINY[case])
    ours = convert(server, source, tmp_path / "bf16", scheme="bf16")
    assert_matches_reference(ours, reference(source, tmp_path / "reference.gguf"))
    small = convert(server, source, tmp_path / "small", scheme="q4_k_m")
    run("llama-completion", "-m", small, "-p", "the", "-n", "2", "-c", "64", "-no-cnv")
    if TINY[case][1]:
        pieces = sentencepiece.SentencePieceProcessor(str(source / "tokenizer.model"))
        assert tokenize(ours, TEXT, tmp_path)[1:] == pieces.encode(TEXT)


def test_a_sentencepiece_vocabulary_that_is_only_in_tokenizer_json_tokenizes_alike(
    server, tmp_path
):
    source = save_tiny(tmp_path / "input", *TINY["mistral"])
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    AutoTokenizer.from_pretrained(source).save_pretrained(source)
    (source / "tokenizer.model").unlink(missing_ok=True)
    text = TEXT + (ROOT / "LICENSE").read_text()[:3000]
    ours = convert(server, source, tmp_path / "out", scheme="q8_0")
    assert tokenize(ours, text, tmp_path) == AutoTokenizer.from_pretrained(source)(text).input_ids


def test_qwens_way_of_splitting_is_told_from_the_tokenizer_alone(server, tmp_path):
    source = save_tiny(tmp_path / "input", "qwen2", False, {"head_dim": 32})
    # For this model type, transformers puts Qwen's own rules around any vocabulary.
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.save_pretrained(source)
    ours = convert(server, source, tmp_path / "out", scheme="q8_0")
    assert gguf.GGUFReader(ours).fields["tokenizer.ggml.pre"].contents() == "qwen2"
    assert tokenize(ours, TEXT, tmp_path) == tokenizer(TEXT).input_ids


def test_smollm2_answers_and_tokenizes_as_in_transformers(server, tmp_path):
    source = model_folder(SMOLLM2)
    model = convert(server, source, tmp_path / "out", scheme="q4_k_m")
    question = ["-p", "What is the capital of France?", "-n", "30", "-c", "256", "--temp", "0"]
    assert "Paris" in run("llama-completion", "-m", model, "--jinja", "--single-turn", *question)
    text = f"<|im_start|>user\n{TEXT}<|im_end|>\n<|endoftext|>"
    assert tokenize(model, text, tmp_path) == AutoTokenizer.from_pretrained(source)(text).input_ids
    assert 'PARAMETER stop "<|im_end|>"' in (model.parent / "Modelfile").read_text()


@pytest.fixture(scope="module")
def deep(server, tmp_path_factory):
    """A float GGUF with enough layers for every rule of the mixes, and rows of 256 and of 96."""
    folder = tmp_path_factory.mktemp("deep")
    sizes = {"hidden_size": 256, "num_hidden_layers": 17, "num_key_value_heads": 1, "head_dim": 24}
    return reference(save_tiny(folder / "input", "llama", True, sizes), folder / "bf16.gguf")


@pytest.mark.slow
def test_every_mix_chooses_llama_cpps_types_and_keeps_the_metadata(server, deep, tmp_path):
    (tmp_path / "text").write_text((ROOT / "LICENSE").read_text())
    flags = ["-f", tmp_path / "text", "-c", "128", "--chunks", "2", "--no-ppl"]
    run("llama-imatrix", "-m", deep, "-o", tmp_path / "imatrix.gguf", *flags)
    run(
        "llama-imatrix",
        "-m",
        deep,
        "-o",
        tmp_path / "imatrix.dat",
        "--output-format",
        "dat",
        *flags,
    )
    schemes = [
        item["name"] for item in server.call("/schemes")["items"] if item["formats"] == ["gguf"]
    ]
    # llama-quantize refuses these without an importance matrix.
    needy = ["q2_k_s", "iq3_xs", "iq3_xxs", *(name for name in schemes if name.startswith("iq2"))]
    cases = [(scheme, None) for scheme in schemes if scheme not in needy]
    cases += [(scheme, tmp_path / "imatrix.gguf") for scheme in (*needy, "q4_0", "iq4_xs")]

    def quantize(scheme, imatrix):
        extra = ["-F", f"imatrix=@{imatrix}"] if imatrix else []
        # A calibrated job would count as having an importance matrix.
        extra += ["-F", "effort=search"]
        job = server.call("/jobs?wait=60", "-F", f"file=@{deep}", "-F", f"scheme={scheme}", *extra)
        return server.download(job, tmp_path / job["id"]) / "model.gguf"

    for scheme, imatrix in cases:
        ours, theirs = quantize(scheme, imatrix), tmp_path / "theirs.gguf"
        run("llama-quantize", *(["--imatrix", imatrix] if imatrix else []), deep, theirs, scheme)
        types = [
            {n: t.tensor_type.name for n, t in ggml.read(path).items()} for path in (ours, theirs)
        ]
        assert types[0] == types[1], scheme
        kept = [
            {k: v for k, v in metadata(p).items() if "imatrix" not in k} for p in (ours, theirs)
        ]
        assert kept[0] == kept[1], scheme

    forms = (None, tmp_path / "imatrix.gguf", tmp_path / "imatrix.dat")
    plain, new, old = (ggml.read(quantize("q4_k", f))["blk.3.ffn_up.weight"].data for f in forms)
    # The old form holds the same sums scaled, which rounds them differently.
    assert (new != old).mean() < 0.01 < 0.1 < (new != plain).mean()


def test_gguf_files_are_one_model_only_as_all_parts_of_a_split(deep, tmp_path):
    def quantize(source, output):
        command = [BINARY, "quantize", source, "--scheme", "q8_0", "-o", tmp_path / output]
        return subprocess.run(command, capture_output=True, text=True).stderr

    parts, mixed = tmp_path / "parts", tmp_path / "mixed"
    parts.mkdir()
    run("llama-gguf-split", "--split-max-tensors", "100", deep, parts / "m")
    quantize(deep, "whole.gguf")
    quantize(parts, "joined.gguf")
    whole, joined = (ggml.read(tmp_path / name) for name in ("whole.gguf", "joined.gguf"))
    assert whole.keys() == joined.keys()
    assert all(np.array_equal(whole[name].data, joined[name].data) for name in whole)

    renamed = shutil.copy(min(parts.iterdir()), tmp_path / "renamed.gguf")
    assert "send every part" in quantize(renamed, "refused.gguf")

    mixed.mkdir()
    shutil.copy(deep, mixed)
    projector = gguf.GGUFWriter(mixed / "mmproj.gguf", "clip")
    projector.add_tensor("mm.0.weight", np.ones((2, 32), np.float32))
    projector.write_header_to_file()
    projector.write_kv_data_to_file()
    projector.write_tensors_to_file()
    projector.close()
    quantize(mixed, "seeing.gguf")
    assert ggml.read(tmp_path / "seeing.gguf").keys() == whole.keys()
    assert (tmp_path / "seeing-mmproj.gguf").read_bytes() == (mixed / "mmproj.gguf").read_bytes()

    (mixed / "mmproj.gguf").rename(mixed / "other.gguf")
    assert "not the parts of one model" in quantize(mixed, "refused.gguf")

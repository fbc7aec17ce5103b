"""Tiny embedders and rerankers, in llama.cpp and in quantd's evaluation."""

import json
import subprocess

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer

from support.command_line import RefusedError, edit_json, loading, quantize, saved, warnings
from support.harness import BINARY
from support.llama_server import llama_server
from support.models.encoders import (
    LINES,
    add_modules,
    centred_error,
    cosines,
    embeddings_of,
    own_text,
    save_encoder,
    scores_of,
    served_embeddings,
    served_scores,
    unit,
)

FLOATS = ["--format", "gguf", "--scheme", "f32"]
RERANKER = "AutoModelForSequenceClassification"
QUERIES, DOCUMENTS = LINES[::2], LINES[1::2]


def rank_figures(before, after):
    """Takes a row of scores for each query."""
    ranks = [np.argsort(np.argsort(scores)) for scores in (before, after)]
    correlations = [np.corrcoef(*pair)[0, 1] for pair in zip(*ranks, strict=True)]
    return [np.mean(correlations), np.mean(before.argmax(1) == after.argmax(1))]


def rounded_and_decoded(folder, *flags):
    """Returns the report of a rounded result, and a float copy that transformers loads."""
    result, copy = folder.with_name("int6"), folder.with_name("decoded")
    report = quantize(folder, result, "--scheme", "int6", *flags)
    quantize(result, copy, "--scheme", "f32")
    return report, copy


@pytest.mark.parametrize(
    ("kind", "task", "pooling"),
    [
        ("bert", "AutoModel", "cls"),
        ("roberta", "AutoModelForMaskedLM", None),
        ("xlm-roberta", "AutoModel", "mean"),
    ],
)
def test_an_embedder_has_its_tokens_and_embeddings_in_llama_cpp(tmp_path, kind, task, pooling):
    folder = save_encoder(tmp_path / "model", kind, task, pooling)
    report = quantize(folder, tmp_path / "out", "--runtime", "llama.cpp", "--effort", "auto")
    assert {tensor["scheme"] for tensor in report["tensors"]} == {"q8_0", None}
    assert not report["warnings"]
    assert "--embeddings" in report["command"]
    texts = [*LINES[:2], "Café  日本 😀"]
    with llama_server(tmp_path / "out", "--embeddings") as call:
        tokens = [call("tokenize", content=text, add_special=True)["tokens"] for text in texts]
        found = served_embeddings(call, texts)
    assert tokens == AutoTokenizer.from_pretrained(folder)(texts)["input_ids"]
    assert cosines(found, embeddings_of(folder, texts)).min() > 0.999


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
def test_a_rerankers_report_gives_the_error_of_its_scores_in_llama_cpp(tmp_path, kind):
    # A broken grade would fail the job, and random weights make much of a token's type.
    folder = save_encoder(tmp_path / "model", kind, RERANKER, initializer_range=0.15)
    if kind == "bert":
        shrink_token_types(folder)
    report = quantize(folder, tmp_path / "out", *FLOATS, *own_text(tmp_path))
    with llama_server(tmp_path / "out", "--reranking") as call:
        found = np.array([served_scores(call, query, DOCUMENTS) for query in QUERIES])
    expected = scores_of(folder, [(query, text) for query in QUERIES for text in DOCUMENTS])
    error = centred_error(expected, found.ravel())
    assert report["embedding_quality"]["centred_error"] == pytest.approx(error, abs=0.01)
    # Only BERT gives the document a token type of its own, which llama.cpp cannot do.
    assert ("computed_differently" in warnings(report)) == (kind == "bert") == (error > 0.01)
    assert "ollama" not in loading(report)


def shrink_token_types(folder):
    weights = load_file(folder / "model.safetensors")
    weights["bert.embeddings.token_type_embeddings.weight"] *= 0.2
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("kind", "pooling", "settings"),
    [
        ("roberta", "mean", {}),
        ("bert", "max", {}),
        ("qwen3", "lasttoken", {}),
        ("qwen3", "mean", {"is_causal": False}),
    ],
)
def test_the_reported_cosine_is_that_of_sentence_transformers(tmp_path, kind, pooling, settings):
    folder = tmp_path / "model"
    if kind == "qwen3":
        saved(folder, kind, tie_word_embeddings=True, **settings)
        edit_json(folder / "tokenizer_config.json", chat_template=None)
        add_modules(folder, pooling, 128)
    else:
        save_encoder(folder, kind, pooling=pooling)
    report, copy = rounded_and_decoded(folder, *own_text(tmp_path))
    before, after = (unit(embeddings_of(model, LINES)) for model in (folder, copy))
    found, expected = report["embedding_quality"], cosines(before, after)
    assert 1 - found["mean_cosine"] == pytest.approx(1 - expected.mean(), rel=0.01)
    assert 1 - found["worst_cosine"] == pytest.approx(1 - expected.min(), rel=0.01)
    assert found["centred_error"] == pytest.approx(centred_error(before, after), rel=0.01)
    ranked = rank_figures(*(vectors[::2] @ vectors[1::2].T for vectors in (before, after)))
    assert [found["rank_correlation"], found["top1_agreement"]] == pytest.approx(ranked)


def test_a_comparison_evaluates_an_encoders_gguf_file_as_its_job_did(tmp_path):
    folder = save_encoder(tmp_path / "model", "roberta")
    report = quantize(folder, tmp_path / "out", "--scheme", "q8_0", *own_text(tmp_path))
    command = [
        BINARY,
        "compare",
        folder,
        tmp_path / "out",
        "--device",
        "cpu",
        "--json",
        *own_text(tmp_path),
    ]
    assert (
        json.loads(subprocess.check_output(command))["rows"][0]["embedding_quality"]
        == report["embedding_quality"]
    )


def test_a_server_settles_the_scheme_and_shows_the_cosine(server, tmp_path):
    folder = save_encoder(tmp_path / "model", "xlm-roberta")
    options = {"runtime": "ollama", "effort": "auto", "evaluation_text": "\n".join(LINES)}
    job = server.run(server.upload(folder), **options)
    assert job["options"]["scheme"] == "q8_0"
    cosine = f"{job['embedding_quality']['mean_cosine']:.5f}"
    for form in ["text", "html"]:
        assert cosine in server.curl(f"/jobs/{job['id']}/report?format={form}")


@pytest.mark.parametrize("stated", [24, 24.0])
def test_ollama_cuts_texts_where_sentence_transformers_does(tmp_path, stated):
    folder = save_encoder(tmp_path / "model", "bert", pooling="mean")
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": stated}))
    SentenceTransformer(str(folder)).save(str(tmp_path / "saved_again"))
    for name in ["model", "saved_again"]:
        quantize(tmp_path / name, tmp_path / f"{name}.out", "--runtime", "ollama")
        assert "num_ctx 24\n" in (tmp_path / f"{name}.out/Modelfile").read_text()


@pytest.mark.parametrize(
    ("line_end", "file_end"), [("\n", "\n"), ("\r\n", ""), (" \n", "\n\n  \n")]
)
def test_an_older_bert_with_only_vocab_txt_gives_the_same_file(tmp_path, line_end, file_end):
    folder = save_encoder(tmp_path / "model", "bert")
    quantize(folder, tmp_path / "new", *FLOATS)
    vocabulary = AutoTokenizer.from_pretrained(folder).get_vocab()
    lines = line_end.join(sorted(vocabulary, key=vocabulary.get))
    (folder / "vocab.txt").write_text(lines + file_end)
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        (folder / name).unlink()
    old = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    weights = load_file(folder / "model.safetensors")
    for new, name in old.items():
        weights = {key.replace(new, name): value for key, value in weights.items()}
    save_file(weights, folder / "model.safetensors")
    quantize(folder, tmp_path / "old", *FLOATS)
    assert (tmp_path / "old/model.gguf").read_bytes() == (tmp_path / "new/model.gguf").read_bytes()


def test_what_would_come_out_wrong_is_refused_with_its_cause(tmp_path):
    def refuses(folder, cause, *flags):
        with pytest.raises(RefusedError, match=cause):
            quantize(folder, tmp_path / "out", *(flags or ["--runtime", "llama.cpp"]))

    tagger = save_encoder(tmp_path / "tagger", "bert", "AutoModelForTokenClassification")
    refuses(tagger, "BertForTokenClassification")
    refuses(save_encoder(tmp_path / "labels", "roberta", RERANKER, num_labels=3), "3 labels")
    refuses(
        save_encoder(tmp_path / "reranker", "roberta", RERANKER),
        "no rerankers",
        "--runtime",
        "ollama",
    )
    refuses(save_encoder(tmp_path / "typed", "bert", RERANKER), "needs token types")
    folder = save_encoder(tmp_path / "model", "bert")
    refuses(folder, "cannot calibrate", "--scheme", "q4_0", "--effort", "calibrated")
    refuses(folder, "no KL divergence", "--max-kl-divergence", "0.1")
    (tmp_path / "line.txt").write_text(" ".join(LINES))
    refuses(folder, "needs 8 different", "--evaluation-text", tmp_path / "line.txt")
    report = quantize(folder, tmp_path / "plain", "--scheme", "q4_0", "--effort", "auto")
    assert "cannot calibrate" in warnings(report)["rounded_plainly"]
    for length in ["256", 0, 2.5]:
        edit_json(folder / "tokenizer_config.json", model_max_length=length)
        refuses(folder, "`model_max_length` has to be a whole number")
    edit_json(folder / "tokenizer_config.json", model_max_length=None, do_lower_case=False)
    refuses(folder, "keeps capital letters")
    add_modules(folder, "mean", 64, "Dense")
    refuses(folder, "a Dense module")

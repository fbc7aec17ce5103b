"""What a GGUF has to carry besides its weights, as llama.cpp's server uses it."""

import numpy as np
import pytest
import torch
from gguf import GGUFReader
from sentence_transformers import SentenceTransformer, models
from tokenizers import Tokenizer, processors
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3ForSequenceClassification

from support import llama_cpp
from support.command_line import RefusedError, distance, edit_json, quantize, saved, warnings
from support.llama_server import llama_server
from support.models import families
from support.models.family_table import FAMILIES, changed

SENTENCE = "the tide turns at seven in the north"
FLOATS = ["--format", "gguf", "--scheme", "f32"]


@pytest.mark.parametrize(("pooling", "is_causal"), [("lasttoken", True), ("mean", False)])
def test_an_embedder_keeps_its_appended_token_and_its_attention(tmp_path, pooling, is_causal):
    folder = tmp_path / "model"
    saved(folder, "qwen3", tie_word_embeddings=True, is_causal=is_causal)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    appended = [("<|endoftext|>", 0)]
    tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", None, appended)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    modules = [models.Transformer(str(folder)), models.Pooling(128, pooling_mode=pooling)]
    SentenceTransformer(modules=modules).save(str(tmp_path / "embedder"))
    expected = SentenceTransformer(str(tmp_path / "embedder")).float().encode(SENTENCE)
    quantize(tmp_path / "embedder", tmp_path / "out", *FLOATS)
    with llama_server(tmp_path / "out", "--embeddings") as call:
        found = call("v1/embeddings", input=SENTENCE)["data"][0]["embedding"]
    assert np.dot(found, expected) / np.linalg.norm(expected) > 0.9999
    ends = GGUFReader(tmp_path / "out/model.gguf").get_field("tokenizer.ggml.eot_token_id")
    assert ends.contents() == 2


def test_a_model_that_attends_both_ways_is_rounded_plainly_and_never_run(tmp_path):
    saved(tmp_path / "model", "qwen3", is_causal=False)
    report = quantize(tmp_path / "model", tmp_path / "out", "--scheme", "q4_0", "--effort", "auto")
    assert "`is_causal` is false" in warnings(report)["rounded_plainly"]
    for model, flags in [
        ("out", ["--scheme", "f16", "--format", "gguf", "--evaluate"]),
        ("model", ["--runtime", "mlx"]),
    ]:
        with pytest.raises(RefusedError, match="causal"):
            quantize(tmp_path / model, tmp_path / "refused", *flags)


@pytest.mark.parametrize("kind", ["tied", "untied", "classifier"])
def test_a_reranker_scores_as_its_logits_for_yes_and_no(tmp_path, kind):
    folder = tmp_path / "model"
    model = saved(folder, "qwen3", tie_word_embeddings=kind == "tied", vocab_size=352).float()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    if kind == "classifier":
        copy = Qwen3ForSequenceClassification.from_pretrained(folder, num_labels=1).float()
        copy.score.weight.data[0] = model.lm_head.weight.data[yes] - model.lm_head.weight.data[no]
        copy.save_pretrained(folder)
    card = "---\npipeline_tag: text-ranking\nbase_model: Qwen/Qwen3-Reranker-0.6B\n---\n# Mine\n"
    (folder / "README.md").write_text(card)
    quantize(folder, tmp_path / "out", *FLOATS)
    prompt = GGUFReader(tmp_path / "out/model.gguf").get_field("tokenizer.chat_template.rerank")
    documents = [SENTENCE, "rain"]
    with llama_server(tmp_path / "out", "--reranking") as call:
        results = call("rerank", query="the tide", documents=documents)["results"]
    for result in results:
        text = prompt.contents().format(query="the tide", document=documents[result["index"]])
        with torch.no_grad():
            logits = model(**tokenizer(text, return_tensors="pt")).logits[0, -1, [yes, no]]
        assert result["relevance_score"] == pytest.approx(logits.softmax(0)[0].item(), abs=2e-3)


@pytest.mark.parametrize(
    ("card", "warns"),
    [("# Qwen3-Embedding\nSee also Qwen3-Reranker.", False), ("pipeline_tag: text-ranking", True)],
)
def test_no_other_model_gets_a_classifier(tmp_path, card, warns):
    saved(tmp_path / "model", "qwen3")
    (tmp_path / "model/README.md").write_text(card)
    report = quantize(tmp_path / "model", tmp_path / "out", *FLOATS)
    assert ("no_classifier" in warnings(report)) == warns
    assert "cls.output.weight" not in [tensor["name"] for tensor in report["tensors"]]


def test_the_advised_sampling_is_the_servers_default(tmp_path):
    saved(tmp_path / "model", "qwen3")
    advised = {"temperature": 0.15, "top_k": 7, "top_p": 0.8, "min_p": 0.01}
    generation = tmp_path / "model/generation_config.json"
    edit_json(generation, do_sample=True, repetition_penalty=1.25, **advised)
    quantize(tmp_path / "model", tmp_path / "out", *FLOATS)
    with llama_server(tmp_path / "out") as call:
        found = call("props")["default_generation_settings"]["params"]
    expected = advised | {"repeat_penalty": 1.25}
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    edit_json(generation, do_sample=False)
    quantize(tmp_path / "model", tmp_path / "greedy", *FLOATS)
    assert "temperature" not in (tmp_path / "greedy/Modelfile").read_text()


def test_a_trained_head_under_tied_settings_is_used(tmp_path):
    untied = changed(FAMILIES["gemma3_text"], tie_word_embeddings=False)
    folder = families.write("gemma3_text", tmp_path / "model", untied)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    expected = families.logits(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    quantize(folder, tmp_path / "out", *FLOATS)
    assert distance(llama_cpp.logits(tmp_path / "out/model.gguf", families.TOKENS), expected) < 0.01


def test_a_model_whose_layers_all_slide_is_refused(tmp_path):
    saved(tmp_path / "model", "gemma3_text", num_hidden_layers=4, query_pre_attn_scalar=64)
    with pytest.raises(RefusedError, match="every layer has a sliding window"):
        quantize(tmp_path / "model", tmp_path / "out", "--scheme", "q8_0")

"""Released embedders and a reranker, in llama.cpp and Ollama, and the evaluation of decoders."""

import functools

import numpy as np
import pytest
import torch
from gguf import GGUFReader
from tokenizers import Tokenizer, processors
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.command_line import RefusedError, quantize, saved, warnings
from support.harness import MINILM, model_folder
from support.llama_server import llama_server
from support.models.encoders import (
    LINES,
    add_modules,
    centred_error,
    cosines,
    embeddings_of,
    own_text,
    scores_of,
    served_embeddings,
    served_scores,
    unit,
)
from support.ollama import serve_ollama, version_in

E5 = "intfloat/e5-small-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WORD_PIECES = [MINILM, E5]
EMBEDDERS = [*WORD_PIECES, MULTILINGUAL, "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
AWKWARD = [
    "Hello, World! The Tide turns at 7:30.",
    "Café naïve Ångström, über São Paulo — déjà vu…",
    "东京是日本的首都。ひらがな と カタカナ がぎぐ",
    "I love it 😀🎉 a👍b",
    "  two  spaces\tand\na line\r\n\u00a0no break\u3000wide",
    "ПРИВЕТ мир, Ελληνικά, Tiếng Việt, İstanbul",
    "don't “quote” $5+3=8 ﬁ ½ x²",
    "zero\u200bwidth soft\u00adhyphen",
]
# The tested llama.cpp's WordPiece keeps combining marks, and only a Hangul syllable's first letter.
BEYOND_WORD_PIECES = ["한국어 문장", "e\u0301le\u0300ve", "नमस्ते दुनिया"]
SEARCHES = {
    "How many people live in Berlin?": [
        "Berlin has about 3.7 million registered inhabitants.",
        "Berlin is well known for its museums.",
        "Some 300,000 students attend a school in Berlin.",
        "Lisbon lies on seven hills above the river.",
    ],
    "bees winter": [
        "Bees cluster around their queen to stay warm in winter.",
        "Winter tyres grip better on snow.",
        "A bee visits hundreds of flowers in a day.",
        "The library closes at six.",
    ],
    "what should I do when the bread dough does not rise after two hours in a warm kitchen": [
        "If dough fails to rise, the yeast is probably dead, so knead in a fresh spoonful.",
        "Bread keeps for three days in a cloth bag.",
        "A warm kitchen is the heart of a house.",
        "Trains to the coast leave every hour.",
    ],
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Gives a model's result and report, from a job that names only its runtime."""

    @functools.cache
    def convert(name):
        folder = tmp_path_factory.mktemp("embedder") / "out"
        flags = ["--runtime", "llama.cpp", "--effort", "auto"]
        return folder, quantize(model_folder(name), folder, *flags)

    return convert


def awkward_texts(name):
    return AWKWARD + ([] if name in WORD_PIECES else BEYOND_WORD_PIECES)


def assert_tokens(call, name, texts):
    found = [call("tokenize", content=text, add_special=True)["tokens"] for text in texts]
    assert found == AutoTokenizer.from_pretrained(model_folder(name))(texts)["input_ids"]


@pytest.mark.parametrize("name", EMBEDDERS)
def test_llama_cpp_gives_the_tokens_and_embeddings(converted, name):
    folder, report = converted(name)
    assert {tensor["scheme"] for tensor in report["tensors"]} == {"q8_0", None}
    texts = LINES + awkward_texts(name)
    with llama_server(folder, "--embeddings") as call:
        assert_tokens(call, name, texts)
        found = cosines(served_embeddings(call, texts), embeddings_of(model_folder(name), texts))
    print(f"{name}: mean {found.mean():.5f}, worst {found.min():.5f}")
    assert found.min() > 0.999


@pytest.mark.parametrize("name", EMBEDDERS)
def test_ollama_gives_the_embeddings_unless_the_report_names_a_later_one(converted, name):
    folder, report = converted(name)
    # sentence-transformers cuts the last text, and Ollama has to cut it in the same place.
    plain = [*LINES, " ".join(LINES * 6)]
    texts = plain + awkward_texts(name)
    with serve_ollama() as ollama:
        ollama.create("embedder", folder)
        answer = ollama.call("embed", model="embedder", input=texts, options={"num_thread": 1})
    found = cosines(answer["embeddings"], embeddings_of(model_folder(name), texts))
    print(f"{name}: {found.round(4)}")
    assert found[: len(plain)].min() > 0.999
    assert (found.min() > 0.999) == (version_in(report) == "0.24") == (name not in WORD_PIECES)


def test_a_reranker_with_token_types_is_approximated_only_on_request(converted, tmp_path):
    with pytest.raises(RefusedError, match="needs token types"):
        converted(RERANKER)
    folder = tmp_path / "out"
    report = quantize(model_folder(RERANKER), folder, "--scheme", "q8_0", *own_text(tmp_path))
    assert "computed_differently" in warnings(report)
    pairs = [(query, text) for query, documents in SEARCHES.items() for text in documents]
    expected = scores_of(model_folder(RERANKER), pairs).reshape(len(SEARCHES), -1)
    with llama_server(folder, "--reranking") as call:
        assert_tokens(call, RERANKER, AWKWARD)
        found = np.array([served_scores(call, *search) for search in SEARCHES.items()])
    print(expected.round(1), found.round(1), sep="\n")
    assert found.argmax(1).tolist() == expected.argmax(1).tolist()


def test_the_reported_cosine_is_the_one_that_llama_cpp_gives(tmp_path):
    flags = ["--scheme", "q4_0", *own_text(tmp_path)]
    reported = quantize(model_folder(MINILM), tmp_path / "out", *flags)["embedding_quality"]
    with llama_server(tmp_path / "out", "--embeddings") as call:
        after = unit(served_embeddings(call, LINES))
    before = unit(embeddings_of(model_folder(MINILM), LINES))
    print(reported, cosines(before, after).mean())
    # llama.cpp also rounds each matrix's inputs to 8 bits.
    assert 1 - reported["mean_cosine"] == pytest.approx(1 - cosines(before, after).mean(), rel=0.05)
    assert reported["centred_error"] == pytest.approx(centred_error(before, after), rel=0.05)


def test_a_decoders_gguf_file_is_evaluated_with_its_pooling_and_its_appended_token(tmp_path):
    folder = tmp_path / "model"
    saved(folder, "qwen3", tie_word_embeddings=True)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    appended = [("<|endoftext|>", 0)]
    tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", None, appended)
    tokenizer.save(str(folder / "tokenizer.json"))
    add_modules(folder, "lasttoken", 128)
    quantize(folder, tmp_path / "floats", "--format", "gguf", "--scheme", "f32")
    flags = ["--scheme", "q8_0", *own_text(tmp_path)]
    of_folder, of_file = (
        quantize(tmp_path / name, tmp_path / f"{name}-out", *flags)["embedding_quality"]
        for name in ["model", "floats"]
    )
    assert of_file["tokens"] == of_folder["tokens"]
    assert of_file["centred_error"] == pytest.approx(of_folder["centred_error"], rel=1e-3)


@torch.no_grad()
def test_a_qwen3_rerankers_report_is_of_its_logits_for_yes_and_no(tmp_path):
    folder = tmp_path / "model"
    saved(folder, "qwen3", vocab_size=352, max_position_embeddings=1024)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    (folder / "README.md").write_text("# Qwen3-Reranker-tiny\n")
    flags = ["--format", "gguf", "--scheme", "f32"]
    quantize(folder, tmp_path / "gguf", *flags)
    prompt = GGUFReader(tmp_path / "gguf/model.gguf").get_field("tokenizer.chat_template.rerank")
    pairs = [{"query": query, "document": text} for query in LINES[::2] for text in LINES[1::2]]
    inputs = [tokenizer(prompt.contents().format(**pair), return_tensors="pt") for pair in pairs]
    report = quantize(folder, tmp_path / "int8", *own_text(tmp_path))
    quantize(tmp_path / "int8", tmp_path / "decoded", "--scheme", "f32")
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])

    def scores(name):
        model = AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype=torch.float32)
        logits = torch.stack([model(**tokens).logits[0, -1] for tokens in inputs])
        return (logits[:, yes] - logits[:, no]).numpy()

    error = centred_error(scores("model"), scores("decoded"))
    assert report["embedding_quality"]["centred_error"] == pytest.approx(error, rel=0.01)


def test_a_cased_word_piece_model_is_refused(tmp_path):
    with pytest.raises(RefusedError, match="keeps capital letters"):
        quantize(model_folder("google-bert/bert-base-cased"), tmp_path / "out", "--scheme", "q8_0")

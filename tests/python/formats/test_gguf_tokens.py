"""A GGUF file gives the original's tokens and stops where it does, or the job is refused."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from support.command_line import RefusedError, edit_json, loading, quantize, saved, warnings
from support.gguf_files import metadata, tokenize
from support.llama_server import llama_server
from support.models.families import family_folder
from support.models.tiny_tokenizer import SPLITTER

TEXT = "the zzq zzqs <zzq_7> 12345"
PATTERNS = {
    "qwen2": SPLITTER,
    "llama-bpe": SPLITTER.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),
    "lfm2": r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]|\s+(?!\S)|\s",
    "unknown": r"\p{L}+|\P{L}",
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    saved(folder, vocab_size=352)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "input")


def convert(folder, name=None):
    flags = ["--tokenizer-pre", name] if name else []
    return quantize(folder, folder.parent / "out", "--scheme", "q8_0", *flags)


def assert_tokens_are_the_originals(folder, text=TEXT):
    found = tokenize(folder.parent / "out/model.gguf", text, folder.parent)
    assert found == AutoTokenizer.from_pretrained(folder)(text).input_ids


def retokenize(folder, rules, ignores_merges=False, unmerged=None):
    """No merge leads to the token `unmerged`, as none does to 588 of Llama 3's."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = PATTERNS[rules]
    tokenizer["model"]["ignore_merges"] = ignores_merges
    if unmerged:
        tokenizer["model"]["vocab"][unmerged] = 320
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.mark.parametrize(
    ("rules", "ignores_merges", "unmerged", "chosen", "name"),
    [
        ("llama-bpe", True, "Ġzzq", None, "llama-bpe"),
        ("llama-bpe", False, "Ġzzq", None, "smaug-bpe"),
        ("lfm2", False, "Ġzzq", None, "smaug-bpe"),
        ("llama-bpe", True, "Ġzzq", "falcon3", "falcon3"),
        # In these, llama.cpp treats whole words otherwise, and no word shows it.
        ("lfm2", False, None, None, "lfm2"),
        ("lfm2", False, "<zzq_7>", None, "lfm2"),
        ("llama-bpe", False, None, "lfm2", "lfm2"),
        ("qwen2", True, "<zzq_7>", None, "qwen2"),
    ],
)
def test_whole_words_are_treated_as_by_the_original(
    folder, rules, ignores_merges, unmerged, chosen, name
):
    retokenize(folder, rules, ignores_merges, unmerged)
    convert(folder, chosen)
    assert metadata(folder.parent / "out/model.gguf")["tokenizer.ggml.pre"][1] == name
    assert_tokens_are_the_originals(folder)


@pytest.mark.parametrize(
    ("rules", "ignores_merges", "chosen", "cause"),
    [
        ("qwen2", True, None, "several tokens of ` zzq`.* correct `ignore_merges`"),
        ("llama-bpe", False, "llama3", "one token of ` zzq`.* give `smaug-bpe`"),
        ("llama-bpe", True, "dbrx", "several tokens of ` zzq`.* give `llama-bpe`"),
        ("qwen2", False, "qwen-2", "did you mean `qwen2`"),
        ("qwen2", False, "tekken", "has the rules of `qwen2`"),
        ("qwen2", False, "next-year", "has the rules of `qwen2`"),
    ],
)
def test_a_pre_tokenizer_that_would_give_other_tokens_is_refused(
    folder, rules, ignores_merges, chosen, cause
):
    retokenize(folder, rules, ignores_merges, "Ġzzq")
    with pytest.raises(RefusedError, match=cause):
        convert(folder, chosen)


@pytest.mark.parametrize("name", ["next-year", "tekken-num3"])
def test_a_build_that_lacks_the_pre_tokenizer_does_not_run_the_file(folder, name):
    retokenize(folder, "unknown")
    report = convert(folder, name)
    assert "unknown_tokenizer_pre" in warnings(report)
    assert not {"llama.cpp", "ollama"} & loading(report)
    assert not (folder.parent / "out/Modelfile").exists()
    with pytest.raises(AssertionError, match="could not load model"):
        tokenize(folder.parent / "out/model.gguf", TEXT, folder.parent)


@pytest.mark.parametrize("kind", ["PreTrainedTokenizerFast", "Qwen2Tokenizer"])
@pytest.mark.parametrize("stated", [True, False])
def test_a_bos_setting_is_ignored_as_in_transformers(folder, stated, kind):
    edit_json(folder / "tokenizer_config.json", add_bos_token=stated, tokenizer_class=kind)
    if not stated:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        first = [("<|im_start|>", 1)]
        tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A", None, first)
        tokenizer.save(str(folder / "tokenizer.json"))
    assert "bos_setting_ignored" in warnings(convert(folder))
    assert_tokens_are_the_originals(folder)


def test_gemma_3s_token_without_an_embedding_changes_no_other(tmp_path):
    folder = shutil.copytree(family_folder("gemma3_text"), tmp_path / "input")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image_soft_token>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert "token_left_out" in warnings(convert(folder))
    assert_tokens_are_the_originals(folder, f"{TEXT}<|im_end|><image_soft_")
    found = tokenize(tmp_path / "out/model.gguf", "<image_soft_token>", tmp_path)
    assert tokenizer.decode(found) == "<image_soft_token>"


def with_stops(folder, count):
    """Adds tokens that llama.cpp does not know by name, of which all but the last are stops."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([f"<|role_{number}|>" for number in range(count + 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    stops = [0, 2, *range(320, 320 + count)]
    edit_json(folder / "generation_config.json", eos_token_id=stops)
    return stops


def test_llama_cpp_stops_at_each_of_the_stop_tokens(folder):
    stops = with_stops(folder, 3)
    convert(folder)
    with llama_server(folder.parent / "out") as call:
        for token in [*stops, stops[-1] + 1]:
            answer = call("completion", prompt="the", n_predict=3, logit_bias=[[token, 100]])
            assert (answer["stop_type"] == "eos") == (token in stops)


def test_more_stop_tokens_than_a_file_holds_are_refused(folder):
    with_stops(folder, 4)
    with pytest.raises(RefusedError, match=r"role_3.* out of `eos_token_id`"):
        convert(folder)

"""A folder with Kimi's kind of tokenizer, against tiktoken itself."""

import base64
import json

import pytest
import tiktoken
import torch
from transformers import AutoModelForCausalLM
from transformers.convert_slow_tokenizer import bytes_to_unicode

from support.command_line import RefusedError, edit_json, quantize
from support.gguf_files import TEXT, keys, save_tiny, tokenize

LETTERS = r"\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
UPPER, LOWER = rf"[\p{{Lu}}\p{{Lt}}{LETTERS}", rf"[\p{{Ll}}{LETTERS}"
LEAD, ENDING = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLITTER = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{ENDING}|{LEAD}{UPPER}+{LOWER}*{ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# As in the releases, some ids between the added tokens are unused.
ADDED = {"[BOS]": 49200, "[EOS]": 49201, "<|im_user|>": 49205}


@pytest.fixture
def folder(tmp_path):
    """SmolLM2's vocabulary, ranked as tiktoken's are: the bytes, and then what each merge makes."""
    folder = save_tiny(tmp_path / "model", "llama", False, {})
    merges = json.loads((folder / "tokenizer.json").read_text())["model"]["merges"]
    (folder / "tokenizer.json").unlink()
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    joined = (bytes(byte_of[it] for it in "".join(pair).replace(" ", "")) for pair in merges)
    pieces = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *joined])
    lines = (f"{base64.b64encode(it).decode()} {rank}\n" for rank, it in enumerate(pieces))
    (folder / "tiktoken.model").write_text("".join(lines))
    settings = {
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {at: {"content": it, "special": True} for it, at in ADDED.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def encode(folder, text):
    lines = map(str.split, (folder / "tiktoken.model").read_text().splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    encoding = tiktoken.Encoding("", pat_str=SPLITTER, mergeable_ranks=ranks, special_tokens=ADDED)
    return encoding.encode(text, allowed_special="all")


def test_llama_cpp_and_the_evaluation_tokenize_as_tiktoken_does(folder, tmp_path):
    text = f"{TEXT} CamelCase's 你好ab<|im_user|>x"
    (tmp_path / "text").write_bytes(text.encode())
    flags = ["--scheme", "q8_0", "--evaluation-text", tmp_path / "text"]
    quality = quantize(folder, tmp_path / "out.gguf", *flags)["model_quality"]
    assert keys(tmp_path / "out.gguf")["tokenizer.ggml.pre"][1] == "kimi-k2"
    tokens = encode(folder, text)
    assert tokenize(tmp_path / "out.gguf", text, tmp_path) == tokens
    # A text file is read with LF for CRLF.
    ids = torch.tensor([encode(folder, text.replace("\r\n", "\n"))])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model(input_ids=ids, labels=ids).loss.exp().item()
    assert quality["original_perplexity"] == pytest.approx(expected, rel=1e-4)


def test_another_class_or_a_damaged_file_is_refused(folder, tmp_path):
    lines = (folder / "tiktoken.model").read_text().splitlines()
    (folder / "tiktoken.model").write_text("\n".join(lines[:300] + lines[301:]))
    with pytest.raises(RefusedError, match="its number from 0"):
        quantize(folder, tmp_path / "out.gguf", "--scheme", "q8_0")
    edit_json(folder / "tokenizer_config.json", auto_map=None)
    with pytest.raises(RefusedError, match="how text is split"):
        quantize(folder, tmp_path / "out.gguf", "--scheme", "q8_0")

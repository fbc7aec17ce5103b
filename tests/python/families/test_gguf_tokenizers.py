"""llama.cpp tokenizes with our GGUF as the `tokenizers` library does with the model's own files."""

import shutil

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers, trainers

from support.gguf_files import convert, metadata, tokenize
from support.models.families import family_folder
from support.models.family_table import VOCABULARY
from support.models.tiny_tokenizer import SPECIAL
from support.models.tiny_tokenizer import SPLITTER as QWEN_2

WITH_MARKS = " नमस्ते"
# Splitters whose rules differ cut this differently.
TEXT = f"It's CamelCase 12345{WITH_MARKS} 你好ab a.b!/\n/ x  \n\n y"
LLAMA_3 = QWEN_2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD = r"[^\r\n\p{L}\p{N}]?"
ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def cased(ending, digits):
    words = f"{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"


def isolating(*patterns):
    return [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]


def keeping(pattern):
    """The form that tokenizers converted from tiktoken have."""
    return [pre_tokenizers.Split(Regex(pattern), "removed", invert=True)]


# A family, its releases' splitter, whether a whole word skips the merges, and llama.cpp's name.
SPLITTERS = {
    "llama": (isolating(LLAMA_3), True, "llama-bpe"),
    "olmo3": (keeping(LLAMA_3), False, "dbrx"),
    "qwen3": (isolating(QWEN_2), False, "qwen2"),
    "qwen3_5": (
        isolating(
            rf"{ENDING}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
            rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
        ),
        False,
        "qwen35",
    ),
    "ministral3": (isolating(cased("", r"\p{N}")), True, "tekken"),
    "gpt_oss": (isolating(cased(f"{ENDING}?", r"\p{N}{1,3}")), True, "gpt-4o"),
    "minimax_m2": (keeping(cased(f"{ENDING}?", r"\p{N}{1,3}")), False, "gpt-4o"),
    "lfm2_moe": (
        isolating(
            r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
            r"|\s*[\r\n]|\s+(?!\S)|\s"
        ),
        True,
        "lfm2",
    ),
    "deepseek_v3": (
        isolating(
            r"\p{N}{1,3}",
            "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
            "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?"
            "[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
        ),
        False,
        "deepseek-v3",
    ),
}


def unsplit_bpe():
    """The merges are learned from the whole text, so a wrong cut anywhere changes the tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=8,
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT, *(TEXT[at : at + 2] for at in range(len(TEXT)))], trainer)
    return tokenizer


@pytest.mark.parametrize("family", SPLITTERS)
def test_a_splitter_is_told_from_its_rules(server, tmp_path, family):
    steps, skips_merges, name = SPLITTERS[family]
    tokenizer = unsplit_bpe()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, tokenizer.pre_tokenizer])
    tokenizer.model.ignore_merges = skips_merges
    source = shutil.copytree(family_folder(family), tmp_path / "input")
    tokenizer.save(str(source / "tokenizer.json"))
    ours = convert(server, source, tmp_path / "out", scheme="q8_0")
    assert metadata(ours)["tokenizer.ggml.pre"][1] == name
    # Under these names, build 9222 cuts a word at each combining mark. Later ones do not.
    text = TEXT.replace(WITH_MARKS, "") if name in ("tekken", "gpt-4o") else TEXT
    assert tokenize(ours, text, tmp_path) == tokenizer.encode(text).ids


def test_gemma_4_merges_pieces_and_shows_its_markers(server, tmp_path):
    source = shutil.copytree(family_folder("gemma4"), tmp_path / "input")
    path = source / "tokenizer.json"
    path.write_text(path.read_text().replace("<|endoftext|>", "<|channel>"))
    ours = convert(server, source, tmp_path / "out", scheme="q8_0")
    text = f"the rain in the east<|channel>{TEXT}"
    tokenizer = Tokenizer.from_file(str(path))
    expected = [tokenizer.token_to_id("<|im_start|>"), *tokenizer.encode(text).ids]
    assert tokenize(ours, text, tmp_path) == expected
    user_defined, control = 4, 3
    assert metadata(ours)["tokenizer.ggml.token_type"][1][:2] == [user_defined, control]


def test_phi_3s_special_tokens_swallow_the_whitespace_after_them(server, tmp_path):
    source = shutil.copytree(family_folder("phi3"), tmp_path / "input")
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_special_tokens([AddedToken("<|im_end|>", rstrip=True)])
    tokenizer.save(str(source / "tokenizer.json"))
    ours = convert(server, source, tmp_path / "out", scheme="q8_0")
    assert tokenize(ours, "a<|im_end|>\nb", tmp_path) == tokenizer.encode("a<|im_end|>b").ids

"""A BPE of any size with a ChatML template, in a form that llama.cpp's converter takes.

It is byte-level with Qwen's splitter, except for Gemma 4, which has SentencePiece's conventions.
"""

import itertools
import json
import string

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
SPLITTER = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# llama.cpp or its converter looks these up by name.
GLM_SPECIAL = ["[gMASK]", "<|user|>", "<|observation|>"]
ADDED = dict.fromkeys(["glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "glm5_next"], GLM_SPECIAL)
ADDED["phi3"] = ["<unk>", "<s>", "</s>"]
ADDED["mistral3"] = ["[IMG_BREAK]", "[IMG_END]"]
COMMON = "etaoinsrhl"


def merges(space):
    """Endless merges, each of an earlier token and a letter, those common in English first."""
    letters = string.ascii_lowercase
    common = [(space, letter) for letter in letters] + list(itertools.product(COMMON, repeat=2))
    yield from common
    yield from (pair for pair in itertools.product(letters, repeat=2) if pair not in common)
    for length in itertools.count(2):
        for stem in itertools.product(letters, repeat=length):
            yield from (("".join(stem), letter) for letter in letters)


def bpe(alphabet, space, size, **options):
    tokens = SPECIAL + alphabet
    pairs = list(itertools.islice(merges(space), size - len(tokens)))
    tokens += ["".join(pair) for pair in pairs]
    vocabulary = {token: at for at, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, **options))
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def byte_level(size):
    tokenizer = bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ", size)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLITTER), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def byte_fallback(size):
    alphabet = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "\n", *string.ascii_lowercase]
    tokenizer = bpe(alphabet, "▁", size, byte_fallback=True)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer


def write_tokenizer(folder, size, model_type):
    added = ADDED.get(model_type, [])
    is_gemma = model_type.startswith("gemma4")
    tokenizer = (byte_fallback if is_gemma else byte_level)(size - len(added))
    tokenizer.add_special_tokens(added)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {
        # This is Phi-4's class. For any other, the converter wants Phi-3's SentencePiece file.
        "tokenizer_class": "GPT2Tokenizer" if model_type == "phi3" else "PreTrainedTokenizerFast",
        "pad_token": SPECIAL[0],
        "bos_token": SPECIAL[1],
        "eos_token": SPECIAL[2],
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))

"""A byte-level BPE of any size, with Qwen's splitter and a ChatML template."""

import itertools
import json
import string

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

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
# The byte-level alphabet's spelling of a space.
SPACE = "Ġ"
COMMON = "etaoinsrhl"


def merges():
    """Endless merges, each of an earlier token and a letter, those common in English first."""
    letters = string.ascii_lowercase
    common = [(SPACE, letter) for letter in letters] + list(itertools.product(COMMON, repeat=2))
    yield from common
    yield from (pair for pair in itertools.product(letters, repeat=2) if pair not in common)
    for length in itertools.count(2):
        for stem in itertools.product(letters, repeat=length):
            yield from (("".join(stem), letter) for letter in letters)


def write_tokenizer(folder, size):
    tokens = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = list(itertools.islice(merges(), size - len(tokens)))
    tokens += ["".join(pair) for pair in pairs]
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, pairs))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLITTER), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": SPECIAL[0],
        "bos_token": SPECIAL[1],
        "eos_token": SPECIAL[2],
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))

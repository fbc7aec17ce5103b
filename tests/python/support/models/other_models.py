"""Tiny random models of no known family, each with its usual class and an input."""

import torch
import transformers
from transformers import AutoConfig

from support.models.family_table import FAMILIES

TOKENS = {"input_ids": torch.arange(5, 29).view(2, 12)}
BOTH_SIDES = TOKENS | {"decoder_input_ids": TOKENS["input_ids"]}
IMAGES = {"pixel_values": torch.linspace(-2, 2, 3072).sin().view(1, 3, 32, 32)}
SPEECH = {"input_features": torch.linspace(0, 99, 2560).sin().view(1, 80, 32)}
SIZES = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 1,
}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 32}
BART = {"vocab_size": 320, "d_model": 128, "pad_token_id": 1, "decoder_start_token_id": 2} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 256}.items()
}
T5 = {"vocab_size": 320, "d_model": 128, "d_ff": 256, "d_kv": 32, "num_heads": 4, "num_layers": 2}
PICTURE = SIZES | {"image_size": 32, "patch_size": 8}

GROUPS = [
    (
        "MaskedLM",
        SIZES,
        TOKENS,
        "albert bert camembert deberta-v2 distilbert electra modernbert mpnet roberta xlm-roberta",
    ),
    (
        "CausalLM",
        DECODER,
        TOKENS,
        "cohere cohere2 exaone4 gemma gemma2 glm4 gpt_neox olmo olmo2 opt phi stablelm starcoder2",
    ),
    ("Seq2SeqLM", BART, BOTH_SIDES, "bart m2m_100 marian mbart pegasus"),
    ("Seq2SeqLM", T5, BOTH_SIDES, "mt5 t5 umt5"),
    (
        "SpeechSeq2Seq",
        BART | {"max_source_positions": 16, "bos_token_id": 2, "eos_token_id": 3},
        SPEECH | {"decoder_input_ids": TOKENS["input_ids"][:1]},
        "whisper",
    ),
    ("ImageClassification", PICTURE | {"num_labels": 64}, IMAGES, "beit dinov2 vit"),
]
OTHERS = {kind: group[:3] for group in GROUPS for kind in group[3].split() if kind not in FAMILIES}


def model_class(kind):
    return getattr(transformers, f"AutoModelFor{OTHERS[kind][0]}")


def other_model(kind):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **OTHERS[kind][1])
    return model_class(kind).from_config(config).bfloat16().eval()


@torch.no_grad()
def outputs(kind, model):
    inputs = OTHERS[kind][2].items()
    given = {
        key: value.to(model.dtype) if value.is_floating_point() else value for key, value in inputs
    }
    return model(**given)[0].float()

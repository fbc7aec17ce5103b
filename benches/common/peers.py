"""llm-compressor and AutoRound, set up to write the layouts that quantd writes."""

from pathlib import Path
from typing import Any

import torch
from compressed_tensors.quantization import (
    QuantizationScheme,
    QuantizationStrategy,
    preset_name_to_scheme,
)
from datasets import Dataset
from llmcompressor import model_free_ptq, oneshot
from llmcompressor.modifiers.gptq import GPTQModifier

PRESETS = {"int8": "W8A16", "int4": "W4A16", "fp8": "FP8_DYNAMIC", "nvfp4": "NVFP4A16"}
# SmolLM2's rows of 576 take groups of 64, which is what quantd picks by itself.
SMOLLM2_GROUP = 64


def peer_scheme(name: str, group_size: int) -> QuantizationScheme:
    scheme = preset_name_to_scheme(PRESETS[name], ["Linear"])
    assert scheme.weights is not None
    if name == "int4":
        scheme.weights.group_size = group_size
    if name == "int8":
        scheme.weights.strategy, scheme.weights.group_size = QuantizationStrategy.CHANNEL, None
    return scheme


def round_plainly(
    source: Path, folder: Path, name: str, group_size: int = SMOLLM2_GROUP, device: str = "cpu"
) -> None:
    ignore = ["lm_head", "model.embed_tokens"]
    model_free_ptq(source, folder, peer_scheme(name, group_size), ignore=ignore, device=device)


def gptq(model: Any, rows: torch.Tensor, folder: Path, group_size: int, **settings: Any) -> None:
    """int4, calibrated on rows of tokens."""
    data = Dataset.from_dict({"input_ids": rows, "attention_mask": torch.ones_like(rows)})
    recipe = GPTQModifier(
        config_groups={"all": peer_scheme("int4", group_size)}, ignore=["lm_head", "re:.*mlp.gate$"]
    )
    oneshot(model=model, dataset=data, recipe=recipe, num_calibration_samples=len(rows), **settings)
    model.save_pretrained(folder)


def gptq_at_its_best(model: Any, rows: torch.Tensor, folder: Path, name: str) -> None:
    """Runs GPTQ with scales searched by importance, which did better than AWQ before GPTQ."""
    scheme = peer_scheme(name, SMOLLM2_GROUP)
    assert scheme.weights is not None
    scheme.weights.observer = "nvfp4_expanded_imatrix" if name == "nvfp4" else "imatrix_mse"
    recipe = GPTQModifier(config_groups={"all": scheme}, ignore=["lm_head"])
    data = Dataset.from_dict({"input_ids": rows, "attention_mask": torch.ones_like(rows)})
    oneshot(model=model, dataset=data, recipe=recipe, num_calibration_samples=len(rows))
    model.save_pretrained(folder)


def auto_round(
    model: Any,
    tokenizer: Any,
    rows: torch.Tensor,
    name: str,
    group_size: int = SMOLLM2_GROUP,
    **settings: Any,
) -> Any:
    """The model with its weights rounded in place, and its activations left alone."""
    from auto_round import AutoRound

    layouts: dict[str, dict[str, Any]] = {
        "int4": {"scheme": "W4A16", "group_size": group_size},
        # With the scheme's own type for activations, it would set their bits back to 4.
        "nvfp4": {"scheme": "NVFP4", "act_bits": 16, "act_data_type": "float"},
    }
    tuner = AutoRound(
        model,
        tokenizer=tokenizer,
        dataset=[row[None] for row in rows],
        nsamples=len(rows),
        seqlen=rows.shape[1],
        enable_alg_ext=True,
        low_cpu_mem_usage=False,
        # On so small a model, compiling takes longer than it saves.
        enable_torch_compile=False,
        **layouts[name],
        **settings,
    )
    return tuner.quantize()[0]

"""Prints, for each folder in fp8_block, the share of the weights that vLLM would change.

It runs in vLLM's environment, and calls what vLLM does for DeepGEMM from Hopper on.
"""

import json
import os
import sys
from pathlib import Path

os.environ.update(TORCHDYNAMO_DISABLE="1", VLLM_LOGGING_STREAM="ext://sys.stderr")

import torch
from safetensors.torch import load_file
from vllm.model_executor.layers.quantization.utils.fp8_utils import requant_weight_ue8m0_inplace


def decoded(codes, scales):
    steps = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return codes.float() * steps[: len(codes), : codes.shape[1]]


for folder in sys.argv[1:]:
    tensors, changed = load_file(Path(folder, "model.safetensors")), []
    for name in (name for name in tensors if name.endswith("weight_scale")):
        codes, scales = tensors[name.removesuffix("_scale")].clone(), tensors[name].float().clone()
        before = decoded(codes, scales)
        requant_weight_ue8m0_inplace(codes, scales)
        changed.append((decoded(codes, scales) != before).flatten())
    print(json.dumps(float(torch.cat(changed).float().mean())))

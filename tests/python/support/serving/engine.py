"""Serves folders in vLLM on a GPU, and saves what it predicts.

It runs in an environment with all of vLLM's dependencies. Each line of its input is a request in
JSON, with a `folder`, the engine's `settings`, and the `scratch` folder that holds the prompts in
`tokens`. It writes `served` and `log` there, and answers with a line that holds an exit status.
"""

import functools
import json
import os
import signal
import sys
import traceback
from pathlib import Path

# vLLM reads these as it is imported. The last three spare it minutes of compiling.
os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOGGING_STREAM="ext://sys.stderr",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    VLLM_USE_FLASHINFER_SAMPLER="0",
    VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER="0",
    VLLM_DEEP_GEMM_WARMUP="skip",
)

import torch
import vllm.v1.worker.gpu.model_runner
import vllm.v1.worker.gpu_worker
from safetensors.torch import load_file, save_file
from vllm import LLM, SamplingParams

TIMEOUT_SECONDS = 400
# The start of each prompt is also continued, since decoding takes other kernels than a prompt does.
CONTINUED_FROM = 32
CONTINUED_TOKENS = 32


def compile_humming_on_demand():
    """Humming would compile a kernel for each range of batch sizes, which takes minutes.

    This gives it only the range that a call falls in, so the same kernel runs.
    """
    # Importing Humming may start CUDA, which has to wait until the process has forked.
    from humming import ops
    from humming.kernel.humming import HummingKernel

    multiply, resolve = ops.humming_gemm, functools.cache(HummingKernel._resolve_configs)

    def multiplying(*, tuning_config, **call):
        copies = 1 if call["sorted_ids"] is None else call["top_k"]
        rows = call["valid_shape_m"] or len(call["inputs"]) * copies
        *_, ranges = resolve(call["layer_config"], call["compute_config"], tuning_config)
        [tuning] = (tuning for low, high, tuning in ranges if low < rows <= high)
        return multiply(tuning_config=json.dumps(tuning), **call)

    ops.humming_gemm = multiplying


def start(folder, settings):
    """An engine with little memory, so that many share the card."""
    is_multimodal = "vision_config" in json.loads(Path(folder, "config.json").read_text())
    no_warm_up = ("enable_jit_warmup", "enable_cutedsl_warmup", "enable_flashinfer_autotune")
    return LLM(
        folder,
        enforce_eager=True,
        max_model_len=512,
        max_num_seqs=16,
        max_num_batched_tokens=512,
        gpu_memory_utilization=0.02,
        kv_cache_memory_bytes=1 << 29,
        enable_prefix_caching=False,
        language_model_only=is_multimodal,
        kernel_config=dict.fromkeys(no_warm_up, False),
        **settings,
    )


def record_logits(model):
    """Returns a list that receives the model's logits. The API would make an object of each."""
    compute, recorded = model.compute_logits, []

    def recording(*arguments, **keywords):
        recorded.append(compute(*arguments, **keywords))
        return recorded[-1].clone()

    model.compute_logits = recording
    return recorded


def kernels(model):
    """The names of the classes that multiply by the model's weights."""
    found = set()
    for module in model.modules():
        method = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
        for part in vars(method).values() if hasattr(method, "__dict__") else ():
            found.add((part if isinstance(part, type) else type(part)).__name__)
    return sorted(name for name in found if "LinearKernel" in name or "Experts" in name)


def chosen(steps, tokens):
    return [step[token].logprob for step, token in zip(steps, tokens, strict=True)]


def serve(folder, settings, scratch):
    prompts = load_file(Path(scratch, "tokens"))["tokens"].tolist()
    compile_humming_on_demand()
    engine = start(folder, settings)
    [recorded] = engine.apply_model(record_logits)
    scoring = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    logits, prompted = [], []
    for prompt in prompts:
        recorded.clear()
        [reply] = engine.generate({"prompt_token_ids": prompt}, scoring, use_tqdm=False)
        logits.append(max(recorded, key=len)[: len(prompt) - 1].cpu())
        prompted.append(chosen(reply.prompt_logprobs[1:], prompt[1:]))
    sampling = SamplingParams(
        max_tokens=CONTINUED_TOKENS, logprobs=0, seed=0, ignore_eos=True, detokenize=False
    )
    starts = [{"prompt_token_ids": prompt[:CONTINUED_FROM]} for prompt in prompts]
    replies = engine.generate(starts, sampling, use_tqdm=False)
    endings = [reply.outputs[0] for reply in replies]
    served = {
        "logits": torch.stack(logits),
        "prompted": torch.tensor(prompted),
        "continuations": torch.tensor(
            [[*reply.prompt_token_ids, *reply.outputs[0].token_ids] for reply in replies]
        ),
        "continued": torch.tensor([chosen(it.logprobs, it.token_ids) for it in endings]),
    }
    about = {
        "version": vllm.__version__,
        "card": torch.cuda.get_device_name(),
        "kernels": " ".join(engine.apply_model(kernels)[0]),
    }
    save_file(served, Path(scratch, "served"), about)


def serve_and_exit(request):
    log = os.open(Path(request["scratch"], "log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    signal.alarm(TIMEOUT_SECONDS)
    try:
        serve(**request)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main():
    # An engine needs a process of its own. Forking spares each the import of vLLM.
    for line in sys.stdin:
        if not (child := os.fork()):
            serve_and_exit(json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    main()

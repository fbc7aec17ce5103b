"""Every family's compressed-tensors results in transformers."""

import pytest
import torch
from compressed_tensors.quantization import disable_quantization
from families import load, logits, model_class
from results import CASES, MODELS, quantize, warnings
from transformers import AutoConfig

# The norm of the difference of the logits, over the norm of the logits. Both sides round the
# decoded weights to BF16, but not always the same way.
TOLERANCE = 0.02
NOT_LOADED = {"needs_vllm", "experts_need_vllm", "experts_do_not_load"}


def loaded_logits(folder):
    """In float32 and with plain activations, where only the weights can make a difference."""
    config = AutoConfig.from_pretrained(folder)
    model, found = model_class(config).from_pretrained(
        folder,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    draft = f"model.layers.{config.get_text_config().num_hidden_layers}."
    found["unexpected_keys"] = [key for key in found["unexpected_keys"] if draft not in key]
    # The first pass, which is as a user would run it, also decodes the weights.
    assert logits(model, [[5, 6]]).isfinite().all()
    model.apply(disable_quantization)
    return logits(torch.nn.Module.float(model)), found


def assert_gives_our_logits(packed, plain):
    found, loading = loaded_logits(packed)
    assert not any(loading.values()), loading
    expected = logits(load(plain))
    distance = float((found - expected).norm() / expected.norm())
    print(f"logits differ by {distance:.5f}")
    assert distance <= TOLERANCE


@pytest.mark.parametrize(("name", "scheme"), CASES)
def test_a_result_gives_our_logits_unless_the_job_warns(server, tmp_path, name, scheme):
    job = quantize(server, name, scheme)
    assert "untested_architecture" not in warnings(job)
    packed = server.download(job, tmp_path / "packed")
    plain = server.run(job["output_checkpoint_id"], scheme="bf16")
    plain = server.download(plain, tmp_path / "plain")
    if warnings(job) & NOT_LOADED:
        with pytest.raises((AssertionError, AttributeError, RuntimeError)):
            assert_gives_our_logits(packed, plain)
    else:
        assert_gives_our_logits(packed, plain)


def test_the_list_of_families_names_the_schemes_that_are_not_warned_of(server):
    for family in server.call("/families")["items"]:
        name = next(name for name in MODELS if name in family["model_types"])
        loaded = [
            scheme
            for scheme in family["vllm_schemes"]
            if not warnings(quantize(server, name, scheme)) & NOT_LOADED
        ]
        assert loaded == family["transformers_schemes"], name

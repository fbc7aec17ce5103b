"""Every family's compressed-tensors results in transformers."""

import pytest

from support.command_line import edit_json
from support.compressed_results import CASES, MODELS, quantize, warnings
from support.models.families import assert_gives_our_logits

NOT_LOADED = {"needs_vllm", "experts_need_vllm"}


@pytest.mark.parametrize(("name", "scheme"), CASES)
def test_a_result_gives_our_logits_unless_it_is_guarded(server, tmp_path, name, scheme):
    job = quantize(server, name, scheme)
    assert "untested_architecture" not in warnings(job)
    packed = server.download(job, tmp_path / "packed")
    plain = server.run(job["output_checkpoint_id"], scheme="bf16")
    plain = server.download(plain, tmp_path / "plain")
    if warnings(job) & NOT_LOADED:
        with pytest.raises(ValueError, match="random weights"):
            assert_gives_our_logits(packed, plain)
        # The guard keeps nobody from a result that would have been right.
        edit_json(packed / "config.json", transformers_weights=None)
        with pytest.raises((AssertionError, AttributeError, RuntimeError)):
            assert_gives_our_logits(packed, plain)
    else:
        assert_gives_our_logits(packed, plain)


def test_the_list_of_families_names_the_schemes_that_are_not_warned_of(server):
    for family in server.call("/families")["items"]:
        if not {"calibrated", "compressed-tensors"} <= set(family["supports"]):
            # vLLM is not tried with encoders.
            assert family["vllm_schemes"] == family["transformers_schemes"] == []
            continue
        name = next(name for name in MODELS if name in family["model_types"])
        loaded = [
            scheme
            for scheme in ("int4", "fp8", "nvfp4")
            if not warnings(quantize(server, name, scheme)) & NOT_LOADED
        ]
        assert loaded == family["transformers_schemes"], name

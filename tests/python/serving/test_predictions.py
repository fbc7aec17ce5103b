"""What vLLM predicts from our results on a GPU, with each float original as a control."""

import pytest

from support.serving.cases import CONTROLS, RESULTS
from support.serving.measure import assert_served_as_evaluated, measured


@pytest.mark.parametrize("case", CONTROLS, ids=str)
def test_vllm_serves_the_float_original_as_transformers_runs_it(case):
    control = measured(case)
    assert control["is_served"]
    # BF16 causes up to 0.05, where it sends tokens to other experts.
    assert control["distance"] < 0.07


@pytest.mark.parametrize("case", RESULTS, ids=str)
def test_vllm_serves_what_quantd_evaluated(case):
    assert_served_as_evaluated(case)

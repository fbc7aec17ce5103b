"""Whatever `tested.toml` claims is what the other tests run."""

import re

import pytest

from support.harness import ROOT
from support.models.family_table import FAMILIES
from support.models.other_models import OTHERS
from support.tested import TABLE, language_types, listed

PINS = {
    "vllm": ("tests/python/vllm-requirements.txt", r"^vllm==(\d+\.\d+)"),
    "transformers": ("tests/python/requirements.txt", r"^transformers==(\d+\.\d+)"),
    "mlx": ("tests/python/requirements.txt", r"^mlx-lm\[cpu\]==(\d+\.\d+)"),
    "llama.cpp": (".ci/run", r"llama\.cpp=(\d+)"),
    "ollama": (".ci/run", r"ollama=(\d+\.\d+)"),
}


@pytest.mark.parametrize("runtime", TABLE["versions"])
def test_the_version_is_the_one_that_the_tests_install(runtime):
    path, pattern = PINS[runtime]
    pinned = re.search(pattern, (ROOT / path).read_text(), re.MULTILINE)[1]
    assert TABLE["versions"][runtime].removeprefix("b") == pinned


@pytest.mark.parametrize("runtime", TABLE["versions"])
def test_every_listed_type_has_a_tiny_model(runtime):
    assert listed(runtime) <= set(OTHERS).union(*map(language_types, FAMILIES))


def test_mlx_vlm_is_listed_with_its_pinned_version_and_only_for_mlx_results():
    requirements = (ROOT / "tests/python/requirements.txt").read_text()
    assert f"\nmlx-vlm=={TABLE['mlx_vlm']['version']}." in requirements
    assert set(TABLE["mlx_vlm"]["model_types"]) <= listed("mlx")

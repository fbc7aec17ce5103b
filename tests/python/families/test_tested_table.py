"""Whatever `tested.toml` claims is what the other tests run."""

import re

import pytest

from support.harness import ROOT
from support.models.family_table import FAMILIES
from support.models.other_models import OTHERS
from support.tested import TABLE, WRITES, language_types, listed

PINS = {
    "vllm": ("tests/python/vllm-requirements.txt", r"^vllm==(\d+\.\d+)"),
    "transformers": ("tests/python/requirements.txt", r"^transformers==(\d+\.\d+)"),
    "mlx": ("tests/python/requirements.txt", r"^mlx-lm\[cpu\]==(\d+\.\d+)"),
    "llama.cpp": (".ci/run", r"llama\.cpp=(\d+)"),
    "ollama": (".ci/run", r"ollama=(\d+\.\d+)"),
    "onnxruntime": ("tests/python/requirements.txt", r"^onnxruntime==(\d+\.\d+)"),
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


def names(model_types):
    return ", ".join(f"`{name}`" for name in sorted(model_types))


def among(families, model_types):
    missing, others = families - model_types, model_types - families
    text = f"Every family but {names(missing)}" if missing else "Every family"
    return f"{text}. Also {len(others)} models of no known family" if others else text


def manual_cells(families):
    """The first three cells of each runtime's row."""
    versions = TABLE["versions"]
    models = TABLE["served"]["models"]
    served = {model["model_type"] for model in models}
    schemes = {scheme for model in models for scheme in model["schemes"]}
    failing = (row["model_types"] for row in TABLE["rows"] if row.get("limit") == "fails")
    ran = {
        "transformers": (versions["transformers"], listed("transformers").difference(*failing)),
        "llama.cpp": (versions["llama.cpp"], listed("llama.cpp")),
        "Ollama": (versions["ollama"], listed("ollama")),
        "mlx-lm": (versions["mlx"], listed("mlx")),
        "mlx-vlm": (TABLE["mlx_vlm"]["version"], set(TABLE["mlx_vlm"]["model_types"])),
    }
    cells = {
        name: [f"{name} {version}", among(families, model_types), ""]
        for name, (version, model_types) in ran.items()
    }
    cells["vLLM"] = [
        f"vLLM {versions['vllm']} on an {TABLE['served']['card']}",
        f"{len(served)} of {len(families)} families, in some of {names(schemes)}",
        names(listed("vllm") - served),
    ]
    return cells


def test_the_manuals_table_is_made_from_the_file(server):
    families = {family["model_types"][-1] for family in server.call("/families")["items"]}
    path = ROOT / "docs/runtimes.md"
    manual = path.read_text()
    for name, cells in manual_cells(families).items():
        start = re.compile(rf"^\| {re.escape(name)} [^|]*\|[^|]*\|[^|]*\|", re.MULTILINE)
        manual, count = start.subn(f"| {' | '.join(cells)} |", manual)
        assert count == 1, name
    if WRITES:
        path.write_text(manual)
    assert path.read_text() == manual, "to write the table anew, set QUANTD_TEST_WRITE_TESTED=1"


def test_a_family_is_called_served_only_if_the_file_lists_it(server):
    families = server.call("/families")["items"]
    called = {family["model_types"][-1] for family in families if family["served_in_vllm"]}
    assert called == {model["model_type"] for model in TABLE["served"]["models"]}

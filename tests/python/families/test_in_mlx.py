"""Each family's variants in mlx-lm and mlx-vlm, and every setting that changes the logits."""

import json
import shutil

import pytest

from support import mlx_models
from support.harness import codes
from support.marks import mostly_slow
from support.mlx_models import MODELS, assert_converts, distance, logits, tiny_model, vlm_logits
from support.models import families
from support.setting_changes import changed_configs, changed_model


@pytest.mark.parametrize("name", [name for name in MODELS if "-" in name])
def test_each_variant_gives_the_logits_of_transformers(server, tmp_path, name):
    assert_converts(server, name, tmp_path)


@pytest.mark.parametrize(("name", "key"), mlx_models.REFUSED.items())
def test_a_variant_that_mlx_lm_lacks_is_refused(server, name, key):
    with pytest.raises(RuntimeError, match=f"mlx-lm would ignore this model's `{key}`"):
        server.run(families.family_folder(name), format="mlx", scheme="int4")


@pytest.mark.parametrize("name", mostly_slow([name for name in MODELS if "-" not in name]))
def test_each_setting_is_followed_refused_or_warned_of(server, tmp_path, name):
    folder = shutil.copytree(tiny_model(name, tmp_path), tmp_path / "model")
    model = families.load(folder)
    usual = families.logits(model)
    followed, wrong = 0, []
    for key, config in changed_configs(json.loads((folder / "config.json").read_text())):
        (folder / "config.json").write_text(json.dumps(config))
        expected = changed_model(folder, model.state_dict(), families.logits)
        if expected is None or not distance(expected.numpy(), usual) > 1e-3:
            continue
        try:
            job = server.run(folder, format="mlx", scheme="f32")
        except RuntimeError as refusal:
            assert "`config.json`" in str(refusal)  # noqa: PT017
            continue
        if "computed_differently" in codes(job["warnings"]):
            assert key == "truncate"
            continue
        followed += 1
        result = server.download(job, tmp_path / "result")
        end = mlx_models.context(result) if "context_shortened" in codes(job["warnings"]) else None
        for run in [logits] if "needs_mlx_lm" in codes(job["warnings"]) else [logits, vlm_logits]:
            off = distance(run(result)[:, :end], expected[:, :end])
            wrong += [] if off < 3e-4 else [f"{key}: {run.__name__} off by {off}"]
    assert not wrong
    assert followed

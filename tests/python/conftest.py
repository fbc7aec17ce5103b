import gc

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.harness import create_key, serve

# pytest shows the values in a failed assertion only for the modules that it rewrites.
pytest.register_assert_rewrite("support.serving.measure")


def pytest_collection_finish():
    # Every full garbage collection would otherwise walk all the objects of torch and transformers.
    gc.freeze()


@pytest.fixture(scope="session")
def server():
    with serve() as running:
        yield running


@pytest.fixture
def keyed(tmp_path):
    """A server of its own, and the key that it wants."""
    key = create_key(tmp_path / "data")
    with serve(data=tmp_path / "data") as running:
        yield running, key


@pytest.fixture
def small_model(tmp_path):
    folder = tmp_path / "my modèle"
    folder.mkdir()
    draws = np.random.default_rng(0).standard_normal((64, 256), dtype=np.float32)
    save_file({"fc.weight": draws, "fc.bias": draws[0]}, folder / "model.safetensors")
    (folder / "read me.txt").write_text("notes")
    return folder

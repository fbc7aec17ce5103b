import pytest

from support.graphs import Workbench


@pytest.fixture
def bench(tmp_path):
    return Workbench(tmp_path)

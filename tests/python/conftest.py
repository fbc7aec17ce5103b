import pytest

from harness import serve


@pytest.fixture(scope="session")
def server():
    with serve() as running:
        yield running

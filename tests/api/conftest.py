import pytest

from tests.support.server import Server


@pytest.fixture(scope="session")
def server():
    with Server("--tp", 2, "--name", "smol", "--context", 2048, "--parallel", 4, api_key="secret") as server:
        yield server.ready()

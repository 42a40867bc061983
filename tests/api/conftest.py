import pytest

from tests.support.exactness import ALWAYS_DRAFT
from tests.support.server import Server, with_startup_code


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    code = f"from tensorfold.lanes.drafts import depth\nvars(depth).update({ALWAYS_DRAFT})"
    flags = "--tp", 2, "--name", "smol", "--context", 2048, "--parallel", 4
    with Server(*flags, api_key="secret", env=with_startup_code(tmp_path_factory.mktemp("startup"), code)) as server:
        yield server.ready()

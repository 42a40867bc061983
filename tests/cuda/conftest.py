import os

import pytest

from tests.support.checkpoints import ROOT


@pytest.fixture(scope="module")
def interpreter():
    """Ranks started meanwhile run `--device cuda` in Triton's interpreter."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests/support/interpreter"), prepend=os.pathsep)
        yield

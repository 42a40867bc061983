import pytest

from tests.support.agents import THINKING_TEMPLATE
from tests.support.checkpoints import save_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its weights are noise, and its template reasons and writes calls."""
    folder = save_model(tmp_path_factory.mktemp("model"))
    (folder / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    return folder

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.agents import THINKING_TEMPLATE
from tests.support.checkpoints import save_model
from tests.support.server import Server

SCHEMATHESIS = Path(sys.executable).with_name("schemathesis")


@pytest.mark.thorough
@pytest.mark.timeout(1200)
def test_schemathesis_finds_no_server_error(tmp_path):
    model = save_model(tmp_path / "model", max_position_embeddings=256)
    (model / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    with Server("--model", model, "--max-tokens", 8, "--parallel", 64) as server:
        command = [SCHEMATHESIS, "run", f"{server.ready().url}/openapi.json", "--checks", "not_a_server_error"]
        flags = ["--seed", "0", "--max-examples", "100", "--suppress-health-check", "all", "--continue-on-failure"]
        result = subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True)
        print(result.stdout, result.stderr)
        assert result.returncode == 0
        assert "Traceback" not in server.log  # as from a stream that had already begun with 200

"""The oldest transformers and huggingface-hub that pyproject.toml allows."""

import os
import re
import sys
import tomllib

import pytest

from tests.support.checkpoints import FAMILIES, ROOT, save_model
from tests.support.lab import run

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

# Prints transformers' version, each folder's spec, and a chat with the last.
SERVE = """
import pathlib, sys
sys.modules["torch"] = None  # as a launch does
import transformers
from tensorfold import Engine
from tensorfold.models.config import read_spec

folders = list(map(pathlib.Path, sys.argv[1:]))
print(transformers.__version__, *map(read_spec, folders), sep="\\n")
with Engine(folders[-1], threads=1) as engine:
    reply = engine.generate([{"role": "user", "content": "Is it free?"}], max_tokens=9, seed=1, score_prompt=True)
print(ascii(reply.text), reply.prompt_logprobs)
"""


def floor_of(package):
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return re.search(rf"\b{package}>=([0-9.]+)", " ".join(requirements))[1]


@pytest.fixture(scope="module")
def with_oldest(tmp_path_factory):
    """An environment in which they hide the installed ones."""
    packages = tmp_path_factory.mktemp("packages")
    pins = [f"{package}=={floor_of(package)}" for package in ("transformers", "huggingface-hub")]
    run(sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--target", packages, *pins)
    return os.environ | {"PYTHONPATH": str(packages)}


def test_they_read_every_family_as_the_installed_ones_do(with_oldest, tmp_path):
    folders = [save_model(tmp_path / family, family=family) for family in FAMILIES]
    (version, *theirs), (_, *ours) = (
        run(sys.executable, "-c", SERVE, *folders, cwd=ROOT, env=env).splitlines() for env in (with_oldest, None)
    )
    assert version.startswith(floor_of("transformers"))
    assert theirs == ours
    assert len(ours) == len(FAMILIES) + 1


@pytest.mark.thorough
def test_the_tests_of_configs_text_and_the_hub_pass_with_them(with_oldest):
    paths = "tests/models/test_llama.py", "tests/models/test_published.py", "tests/text", "tests/cli/test_library.py"
    run(sys.executable, "-m", "pytest", "-q", *paths, cwd=ROOT, env=with_oldest)

"""The package serves when it is installed the way users install it, away from the checkout."""

import shutil
import sys

import pytest

from tests.support.checkpoints import ROOT
from tests.support.lab import run
from tests.support.server import Server

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed elsewhere."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, copy / name)
    run("git", "init", "-q", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "Copy", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "-q", "torch==2.13.0")
    return folder


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.thorough)])
def test_an_installed_copy_serves(source, repository, environment, tmp_path):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, repository)  # by way of the source package
        [requirement] = tmp_path.glob("*.whl")
    else:
        requirement = f"git+file://{repository}"
    run(environment / "bin/pip", "uninstall", "-qy", "tensorfold")
    run(environment / "bin/pip", "install", "-q", requirement)

    with Server("--tp", 2, tfrank=environment / "bin/tfrank", cwd=tmp_path) as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        stream = server.ready().openai.chat.completions.create(
            model="any", messages=question, temperature=0, max_tokens=12, stream=True
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in stream)

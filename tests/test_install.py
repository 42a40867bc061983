"""The package serves when it is installed the way users install it, away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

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


@pytest.mark.thorough
def test_gpu_check_builds_from_wheels_and_runs_a_stage_with_no_network(repository, tmp_path):
    """Its Python has this one's packages, less TensorFold and those that travel."""
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "python")
    [site] = tmp_path.glob("python/lib/*/site-packages")
    for path in Path(torch.__file__).parents[1].iterdir():
        if not re.search("tensorfold|msgspec|nanobind|scikit_build_core", path.name):
            (site / path.name).symlink_to(path)
    download = sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", tmp_path / "wheels"
    run(*download, "msgspec", "nanobind", "scikit-build-core")

    def offline(*arguments):
        command = ["unshare", "--map-root-user", "--net", repository / "scripts/gpu-check", "--out", "out", *arguments]
        environment = os.environ | {"PYTHON": str(tmp_path / "python/bin/python")}
        return subprocess.run(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True)

    assert re.search("-d wheels 'msgspec.*' 'nanobind.*' 'scikit-build-core.*'$", offline("--emulate").stderr)
    assert offline("--emulate", "--stage", "profile", "wheels").returncode == 0
    report = (tmp_path / "out/gpu-check.md").read_text()
    assert re.search(r"\| profile \|.*Passed", report)
    assert "No GPU ran" in report
    assert "_product`" in report

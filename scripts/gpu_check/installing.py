"""Gives the stages a built package: .venv's, or one that is built beside the checkout with no network."""

import os
import shutil
import sys
from pathlib import Path

from jobs import Job
from redaction import without_secrets

ROOT = Path(__file__).resolve().parents[2]
BUILT = ROOT / "build/offline" / sys.implementation.cache_tag
SITE = BUILT / "site"


def has_venv() -> bool:
    return (ROOT / ".venv/built-from").exists()


def environment() -> dict[str, str]:
    """The checkout comes last on the path. It is there for tests/, and its own tensorfold/ has no kernels."""
    variables = without_secrets(os.environ) | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    variables.pop("PYTHONSAFEPATH", None)  # the benchmarks import their neighbours
    folders = [] if has_venv() else [str(SITE)]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH"), str(ROOT)]))
    return variables


def jobs(wheels: Path | None) -> list[Job]:
    if has_venv():
        return [Job("scripts/setup", [ROOT / "scripts/setup", "dev"])]
    shutil.rmtree(SITE, ignore_errors=True)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-cache-dir"]
    install += ["--root-user-action=ignore", "--no-index", "--no-deps", "--no-compile", "--target", str(SITE)]
    build = ["--no-build-isolation", "--upgrade", f"--config-settings=build-dir={BUILT / 'cmake'}", str(ROOT)]
    return [
        *([Job("Installing the wheels", [*install, *sorted(wheels.glob("*.whl"))])] if wheels else []),
        Job("Checking the packages", [sys.executable, Path(__file__).with_name("lacking.py"), ROOT, SITE]),
        Job("Building", [*install, *build]),
    ]

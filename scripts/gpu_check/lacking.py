"""lacking.py ROOT SITE names every package that this Python lacks at once, with the command that fetches them."""

import platform
import shlex
import sys
import tomllib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from pip._vendor.packaging.requirements import Requirement  # pip is the one package that is sure to be here
from pip._vendor.packaging.version import Version

TEST_TOOLS = "pytest", "pytest-timeout", "pytest-xdist"


def needed(root: Path, site: Path) -> list[str]:
    """Wheels are installed without their own needs, so those count too."""
    project = tomllib.loads((root / "pyproject.toml").read_text())
    lines = [*project["build-system"]["requires"], *project["project"]["dependencies"], *TEST_TOOLS]
    lines += project["project"]["optional-dependencies"]["cuda"]
    return lines + [line for wheel in metadata.distributions(path=[str(site)]) for line in wheel.requires or []]


def lacking(lines: Iterable[str]) -> list[str]:
    wanted = [each for each in map(Requirement, lines) if not each.marker or each.marker.evaluate({"extra": ""})]
    return sorted({f"{each.name}{each.specifier}" for each in wanted if not _is_met(each)})


def _is_met(requirement: Requirement) -> bool:
    try:
        version = Version(metadata.version(requirement.name))
    except metadata.PackageNotFoundError:
        return False
    # NVIDIA's containers call their torch 2.11.0a0.
    return any(requirement.specifier.contains(each, prereleases=True) for each in (version, version.base_version))


def main() -> None:
    if missing := lacking(needed(Path(sys.argv[1]), Path(sys.argv[2]))):
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        sys.exit(
            f"{sys.executable} lacks packages. Run scripts/setup dev, or fetch them on an {platform.machine()} host "
            f"with a network and pass that folder: pip download --no-deps --only-binary=:all: "
            f"--python-version {python} -d wheels {shlex.join(missing)}"
        )


if __name__ == "__main__":
    main()

"""An emulator that runs the CUDA backend's sm_121 PTX on the CPU. `driver.install` turns it on in this process."""

import os
from pathlib import Path


def child_environment():
    """The variables with which a new Python process, such as a rank, gets the emulator as its GPU."""
    from tests.support.ptx import native

    native.library()  # now, since a rank that built it would be taken for a hung one
    folders = [str(Path(__file__).parent / "startup"), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}

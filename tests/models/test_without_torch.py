import subprocess
import sys

from tensorfold.models.config import read_spec
from tests.support.checkpoints import FAMILIES, save_model

READ_SPECS = """
import pathlib, sys
sys.modules["torch"] = None
from tensorfold.models.config import read_spec
print([read_spec(pathlib.Path(folder)) for folder in sys.argv[1:]])
"""


def test_every_config_reads_the_same_in_a_leader_that_hides_torch(tmp_path):
    folders = [save_model(tmp_path / family, family=family) for family in FAMILIES]
    printed = subprocess.check_output([sys.executable, "-c", READ_SPECS, *folders], text=True)
    assert printed.strip() == str(list(map(read_spec, folders)))

"""What the compiler must keep, though no result depends on it."""

import re
import subprocess

from tensorfold import _kernels


def test_the_tiles_keep_their_prefetches():
    listing = subprocess.check_output(["objdump", "--disassemble", "--no-show-raw-insn", _kernels.__file__], text=True)
    assert len(re.findall(r"prefetcht1|pldl2keep", listing)) > 100

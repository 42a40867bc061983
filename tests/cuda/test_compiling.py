import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.checkpoints import ROOT
from tests.support.ranks import on_each

pytestmark = [pytest.mark.triton, pytest.mark.timeout(900)]

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10, 121: 99 << 10}  # the most for one block, by compute capability


def compile_for(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.cuda.compile_for", str(capability), str(SHARED_BYTES[capability])]
    printed = subprocess.run(command, cwd=ROOT, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [json.loads(line) for line in printed.splitlines()]


def test_every_kernel_variant_compiles_within_each_chips_shared_memory():
    sources = "".join(path.read_text() for path in (ROOT / "tensorfold/backends/cuda/kernels").glob("*.py"))
    launched = set(re.findall(r"\blaunch\(\s*(_\w+)", sources))
    for capability, kernels in zip(SHARED_BYTES, on_each(compile_for, SHARED_BYTES), strict=True):
        print(
            f"sm_{capability}: {len(kernels)} variants, at most {max(each['shared_bytes'] for each in kernels)} bytes"
        )
        assert {kernel["name"] for kernel in kernels} == launched
        assert [kernel for kernel in kernels if kernel["shared_bytes"] > SHARED_BYTES[capability]] == []
        assert all(kernel["cubin_bytes"] > 0 and not kernel["atomics"] for kernel in kernels)
        assert all(kernel["tensor_cores"] for kernel in kernels if kernel["name"] == "_product" and kernel["bf16"])
        assert {"_product", "_attend"} <= {
            kernel["name"] for kernel in kernels if kernel["bf16"] and kernel["tensor_cores"]
        }
        follow_the_rows = [each for each in kernels if each["name"] in ("_product", "_attend") and each["tensor_cores"]]
        assert {each["wide_mma"] for each in follow_the_rows if each["reads_bytes"]} == {capability == 90}

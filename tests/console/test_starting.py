"""No request disturbs a start."""

import contextlib
import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support.checkpoints import ROOT
from tests.support.server import Server, free_port


def test_listing_the_models_from_the_first_moment_disturbs_neither_the_start_nor_the_list(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "models--tiny--stored/snapshots" / ("0" * 40))
    port, answers = free_port(), []

    def poll():
        while "Ready in" not in server.log and server.process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                answers.append(http.get("/console/models"))
            time.sleep(0.05)

    with (
        Server("--model", tiny_model, port=port, env=os.environ | {"HF_HUB_CACHE": str(tmp_path)}) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as http,
        ThreadPoolExecutor() as pool,
    ):
        for polling in [pool.submit(poll) for _ in range(2)]:
            polling.result()
        assert "Traceback" not in server.ready().log
    assert {answer.status_code for answer in answers} == {200}
    assert {model["problem"] for answer in answers for model in answer.json()["models"]} == {None}


def test_only_one_module_imports_transformers():
    importing = re.compile(r"^\s*(from|import) transformers\b", re.MULTILINE)
    sources = (path for path in (ROOT / "tensorfold").rglob("*.py") if "_source" not in path.parts)
    assert [path.name for path in sources if importing.search(path.read_text())] == ["transformers_import.py"]

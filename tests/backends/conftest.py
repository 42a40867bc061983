import pytest

from tests.support.backend import CPU_TARGETS, CUDA_TARGETS


@pytest.fixture(params=[*CPU_TARGETS, *CUDA_TARGETS])
def target(request, monkeypatch):
    request.param.set_up(monkeypatch)
    yield request.param
    request.param.check_guards()
    if mark := request.node.get_closest_marker("kernels"):
        request.param.check_launched(mark.args)

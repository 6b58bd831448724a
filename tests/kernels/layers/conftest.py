import pytest

from c2dropout.kernels import layers
from c2dropout.kernels.backends import cpu


def _use(name, monkeypatch):
    backend = cpu.CpuBackend(name)
    monkeypatch.setattr(layers, "backend_for", lambda device: backend)
    return "cpu"


@pytest.fixture(params=cpu.instruction_sets())
def instruction_set(request, monkeypatch):
    _use(request.param, monkeypatch)


@pytest.fixture(params=[*cpu.instruction_sets(), pytest.param("cuda", marks=pytest.mark.cuda)])
def where(request, monkeypatch):
    """A device, and on the CPU each instruction set in turn."""
    return "cuda" if request.param == "cuda" else _use(request.param, monkeypatch)

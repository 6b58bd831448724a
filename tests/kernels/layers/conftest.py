import pytest

from c2dropout.kernels import layers
from c2dropout.kernels.backends import cpu


@pytest.fixture(params=[*cpu.instruction_sets(), pytest.param("cuda", marks=pytest.mark.cuda)])
def where(request, monkeypatch):
    """A device, and on the CPU each instruction set in turn."""
    if request.param == "cuda":
        return "cuda"
    backend = cpu.CpuBackend(request.param)
    monkeypatch.setattr(layers, "backend_for", lambda device: backend)
    return "cpu"

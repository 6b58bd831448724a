import pytest
import torch

from c2dropout import kernels
from c2dropout.kernels.backends import cpu
from c2dropout.kernels.backends.portable import PortableBackend
from c2dropout.kernels.mask.shards import Runs
from tests.spec import mask_stream
from tests.support import assert_same_bits, reference_mask, reference_values


class Subject:
    def __init__(self, name):
        self.device = torch.device("cuda", 0) if name.endswith("cuda") else torch.device("cpu")
        if name.startswith("portable"):
            self.backend = PortableBackend()
        else:
            self.backend = kernels.backend_for(self.device) if name == "cuda" else cpu.CpuBackend(name)
            assert self.backend.name == name.replace("cuda", "nvrtc")

    def draw(self, x, p, key, **options):
        return kernels.draw(x, p, key, backend=self.backend, **options)

    def apply(self, x, p, bits, **options):
        return kernels.apply(x, p, bits, backend=self.backend, **options)

    def random(self, shape, dtype=torch.float32):
        return torch.randn(shape, dtype=torch.float64).to(self.device, dtype)

    def mask(self, shape, p, key):
        return (self.draw(torch.ones(shape, device=self.device), p, key) != 0).cpu()

    def check(self, x, p, key, start=0):
        """All three forms of the kernel."""
        kept = reference_mask(x.shape, p, key.seed, key.offset, start)
        expected, bits = reference_values(x, kept, p), kernels.empty_bits(x.numel(), self.device).fill_(0xAA)
        assert_same_bits(self.draw(x, p, key, bits=bits, runs=Runs(start)), expected)
        assert bits.cpu().numpy().tobytes() == mask_stream.packed(kept.numpy().ravel())
        assert_same_bits(self.draw(x, p, key, runs=Runs(start)), expected)
        assert_same_bits(self.apply(x, p, bits), expected)


@pytest.fixture(
    params=[
        *cpu.instruction_sets(),
        "portable",
        pytest.param("cuda", marks=pytest.mark.cuda),
        pytest.param("portable-cuda", marks=pytest.mark.cuda),
    ]
)
def subject(request):
    return Subject(request.param)


@pytest.fixture
def restore_threads():
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)

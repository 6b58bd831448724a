import pytest
import torch

from c2dropout import kernels
from c2dropout.kernels import Key, cudnn
from tests.support import DEVICES, assert_same_bits, reference_mask, reference_values


def free_bytes(device):
    if device == "cuda":
        return torch.cuda.mem_get_info()[0]
    try:
        with open("/proc/meminfo") as lines:
            return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable"))
    except OSError:
        return 0


@pytest.mark.slow
@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("size", [2**31 + 77, 2**32 + 77])
def test_more_elements_than_32_bits_count(where, size):
    if free_bytes(where) < 3 * size:
        pytest.skip(f"needs {3 * size >> 30} GiB of free memory")
    x = torch.empty(size, dtype=torch.bfloat16, device=where)
    if x.is_cpu:
        kernels.cpu.advise_huge_pages(x)
    bits = kernels.empty_bits(size, x.device)
    assert not cudnn.serves(x, 0.5)
    for run in (lambda: kernels.draw(x, 0.5, Key(3), out=x, bits=bits), lambda: kernels.apply(x, 0.5, bits, out=x)):
        x.fill_(1)
        run()
        for start in (0, 2**31 - 2048, size - 4173):
            window = x[start : start + 4173]
            kept = reference_mask(window.shape, 0.5, 3, start=start)
            assert_same_bits(window, reference_values(torch.ones_like(window), kept, 0.5))
        assert not torch.equal(x[:77], x[-77:])

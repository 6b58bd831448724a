"""What we assume of cuDNN. Its descriptors need no GPU, only a CUDA build of torch."""

import pytest
import torch

from c2dropout.kernels.backends import cudnn
from c2dropout.kernels.backends.cudnn import library
from c2dropout.kernels.mask import packing
from tests.support import assert_rate

pytestmark = pytest.mark.skipif(not torch.backends.cudnn.is_available(), reason="needs a build of torch with cuDNN")
GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("kind", library.DATA_TYPES.values())
def test_the_reserve_space_has_the_size_of_our_packed_mask(kind):
    tensor = library.create("TensorDescriptor")
    for size in (1, 31, 32, 33, 4099, 2**31 - 1):
        library.load().cudnnSetTensor4dDescriptor(tensor, library.NCHW, kind, 1, 1, 1, size)
        assert library.query_size("cudnnDropoutGetReserveSpaceSize", tensor) == packing.padded_size(size)


def test_a_refusal_names_the_call_and_cudnns_reason():
    with pytest.raises(cudnn.CudnnError, match=r"cudnnSetTensor4dDescriptor failed with CUDNN_STATUS_BAD_PARAM \(.+\)"):
        library.load().cudnnSetTensor4dDescriptor(library.create("TensorDescriptor"), library.NCHW, 0, 1, 1, 1, -1)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", library.DATA_TYPES)
@pytest.mark.parametrize("size", [4096, 4098, 4099, 2**22])
def test_each_alignment_gives_our_layout(dtype, size):
    state = cudnn.State(GPU, 1)
    for before, after in [(0, 0), (1, 0), (0, 1), (2, 2)]:
        x, y = (torch.ones(size + skipped, dtype=dtype, device=GPU)[skipped:] for skipped in (before, after))
        cudnn.forward(x, 0.5, state, bits=(bits := packing.empty_bits(size, GPU)), out=y)
        assert torch.equal(y, 2 * packing.unpack(bits, x.shape).to(dtype))
        assert torch.equal(cudnn.backward(x, 0.5, bits, out=x), y)


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("dtype", library.DATA_TYPES)
def test_the_largest_tensors_that_it_is_given(dtype):
    """Its kernels count in 32-bit integers, and do not say when those overflow."""
    most = cudnn.MOST_ELEMENTS
    if torch.cuda.mem_get_info()[0] < 3 * most * dtype.itemsize:
        pytest.skip("needs more free memory on the GPU")
    assert not cudnn.serves(torch.ones((), dtype=dtype, device=GPU).expand(most + 1), 0.5)
    for size in (most, most - 1):
        x = torch.ones(size, dtype=dtype, device=GPU)
        assert cudnn.serves(x, 0.5)
        y = cudnn.forward(x, 0.5, cudnn.State(GPU, 1), bits=(bits := packing.empty_bits(size, GPU)))
        for start in (0, most // 2, most - 2**20):
            part = y[start : start + 2**20]
            assert torch.equal(part, 2 * packing.unpack(bits[start // 8 :][: 2**17], part.shape).to(dtype))
            assert_rate(part.cpu() == 0, 0.5)
        assert torch.equal(cudnn.backward(x, 0.5, bits, out=x), y)
        del x, y, part
    torch.cuda.empty_cache()

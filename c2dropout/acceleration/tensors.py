"""Which tensors an override may take from torch.

No override asks whether gradients are on, whether a dispatch mode is watching, or what `sdpa_kernel` has chosen. Each
of those can differ between a checkpoint's forward pass and its recomputation, which must get the same mask.
"""

from torch import Tensor

from c2dropout import _torch, kernels
from c2dropout.functional import eager
from c2dropout.kernels import _native
from c2dropout.kernels.backends.portable import PortableBackend


def takes(x: Tensor) -> bool:
    if eager.is_watched() and (_torch.is_transforming() or _torch.is_recorded()):
        return False
    fits = (_native.is_plain(x) and not x.is_neg()) or _torch.is_in_flight(x)
    return fits and (x.is_cpu or (x.is_cuda and not isinstance(kernels.backend_for(x.device), PortableBackend)))

"""The CUDA back end: one fused kernel, compiled for each variant when it is first used."""

from torch import Tensor

from c2dropout.kernels import stream
from c2dropout.kernels.cuda.compiler import UnavailableError
from c2dropout.kernels.cuda.launcher import Launcher
from c2dropout.kernels.cuda.variants import VECTOR_BYTES, Mask, Variant

__all__ = ["CudaBackend", "UnavailableError"]

_NO_KEY = stream.Key(0)


class CudaBackend:
    name = "nvrtc"

    def __init__(self, device_index: int) -> None:
        self._launcher = Launcher(device_index)

    def draw(self, x: Tensor, y: Tensor, bits: Tensor | None, p: float, key: stream.Key, start: int) -> None:
        if bits is None:
            self._run("kDraw", x, y, 0, p, key, start)
        else:
            self._run("kDrawAndSave", x, y, bits.data_ptr(), p, key, start)

    def apply(self, x: Tensor, y: Tensor, bits: Tensor, p: float) -> None:
        self._run("kRead", x, y, bits.data_ptr(), p, _NO_KEY, 0)

    def _run(self, mask: Mask, x: Tensor, y: Tensor, bits: int, p: float, key: stream.Key, start: int) -> None:
        source, target, size, scale = x.data_ptr(), y.data_ptr(), x.numel(), stream.scale(p)
        variant = Variant(x.dtype, mask, (source | target) % VECTOR_BYTES == 0, start % 8 != 0)
        job = (source, target, bits, size, start, key.seed, key.offset // 4, stream.threshold(p), scale, scale)
        self._launcher.launch(variant, size, job)

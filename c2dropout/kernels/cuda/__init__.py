"""The CUDA back end: one fused kernel, compiled for each variant when it is first used."""

from dataclasses import dataclass

from torch import Tensor

from c2dropout.kernels import stream
from c2dropout.kernels.cuda.compiler import UnavailableError
from c2dropout.kernels.cuda.launcher import Launcher
from c2dropout.kernels.cuda.variants import VECTOR_BYTES, Mask, Variant

__all__ = ["AnyKey", "CudaBackend", "DeviceKey", "UnavailableError"]


@dataclass(frozen=True, slots=True)
class DeviceKey:
    """A key that the kernel reads when it runs, so that each replay of a CUDA graph can have another."""

    base: Tensor
    """A seed and an offset, as two contiguous int64s on the GPU."""
    offset: int
    """Added to the base's."""


AnyKey = stream.Key | DeviceKey
_NO_KEY = stream.Key(0)


class CudaBackend:
    name = "nvrtc"

    def __init__(self, device_index: int) -> None:
        self.launcher = Launcher(device_index)

    def draw(self, x: Tensor, y: Tensor, bits: Tensor | None, p: float, key: AnyKey, start: int) -> None:
        self._run("kDraw" if bits is None else "kDrawAndSave", x, y, bits, p, key, start)

    def draw_steps(self, x: Tensor, y: Tensor, bits: Tensor, p: float, key: AnyKey, offset_step: int) -> None:
        """All the steps of `kernels.draw_steps` in one launch. Each must have a multiple of 8 elements."""
        self._run("kDrawAndSave", x, y, bits, p, key, 0, (x.numel() // len(x) // 8, offset_step // 4))

    def apply(self, x: Tensor, y: Tensor, bits: Tensor, p: float) -> None:
        self._run("kRead", x, y, bits, p, _NO_KEY, 0)

    def _run(
        self,
        mask: Mask,
        x: Tensor,
        y: Tensor,
        bits: Tensor | None,
        p: float,
        key: AnyKey,
        start: int,
        steps: tuple[int, int] = (0, 0),
    ) -> None:
        source, target, size, scale = x.data_ptr(), y.data_ptr(), x.numel(), stream.scale(p)
        seed, address = (key.seed, 0) if isinstance(key, stream.Key) else (0, key.base.data_ptr())
        variant = Variant(x.dtype, mask, (source | target) % VECTOR_BYTES == 0, bool(start % 8 or address or steps[0]))
        tensors = source, target, 0 if bits is None else bits.data_ptr(), size, start
        self.launcher.launch(
            variant, size, (*tensors, seed, key.offset // 4, stream.threshold(p), address, *steps, scale, scale)
        )

"""Takes keys from torch's generators, without ever moving one backwards.

Python can only read a CUDA generator's offset and then write it. If another thread's random kernel came in
between, the write would undo its advance, and torch's numbers would repeat. Only torch's own kernels advance it in one
step.
"""

import functools
import itertools
import re
import threading
from types import FrameType

import torch
from torch import Tensor

from c2dropout import _torch
from c2dropout.kernels import Key, _native
from c2dropout.kernels.mask import stream

_WAITS = re.compile(
    r"threading\.(wait|join|_wait_for_tstate_lock)|concurrent\.futures\.thread\._worker"
    r"|(selectors|socket|ssl|multiprocessing\.connection|zmq|ipykernel\.(heartbeat|parentpoller))\..*"
    r"|torch\._inductor\.compile_worker\..*"
)
"""Functions that call no operator themselves. Loaders, pools, notebooks and the compiler keep their threads there."""

_one_at_a_time = threading.Lock()
_clashes = itertools.count()


@_torch.never_compiled_alone
def _is_wait(frame: FrameType) -> bool:
    return _WAITS.fullmatch(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}") is not None


@functools.cache
def _scratch(device_index: int) -> Tensor:
    """Nothing reads it, so streams may share it."""
    with torch.inference_mode(False):
        return torch.empty(1, dtype=torch.float32, device=device_index)


@_torch.never_compiled_alone
def _reserve_among_threads(generator: torch.Generator) -> Key:
    """The same key, at the cost of two launches. Each of the smallest kernels moves the offset by half a step."""
    index = generator.device.index
    scratch = _scratch(torch.cuda.current_device() if index is None else index)
    with _one_at_a_time:
        before = generator.get_offset()
        try:
            scratch.uniform_(generator=generator).uniform_(generator=generator)
        except RuntimeError as error:
            if "graph capture" not in str(error):
                raise
            # While another thread captures a graph, torch refuses its random kernels, so none can come in between.
            return source.move_offset(generator)
        key, after = Key(generator.initial_seed(), before), generator.get_offset()
    # If another thread has drawn meanwhile, the numbers at that offset may be its own. Nobody has a folded key's.
    return key if after == before + stream.OFFSET_STEP else key.fold_in(next(_clashes))


class _Seed(threading.local):
    """Where a thread draws its seeds on the CPU. A new tensor for each would cost more than the draw."""

    def __getattr__(self, name: str) -> Tensor:
        """Only at the first draw: this module may be imported under a mode that makes fake tensors."""
        if name != "tensor":
            raise AttributeError(name)
        with torch.inference_mode(False):
            self.tensor = torch.empty((), dtype=torch.int64, device="cpu")
        return self.tensor


source = _native.KeySource(Key, _Seed(), _is_wait, _reserve_among_threads)

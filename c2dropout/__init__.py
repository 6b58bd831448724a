"""Fast, reproducible dropout, with Caffe2's operators and model helpers on PyTorch."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.2.0"
__all__ = ["Key", "PerformanceWarning", "accelerate", "functional", "keyed", "nn", "to_torch"]

if TYPE_CHECKING:
    from c2dropout import functional, nn
    from c2dropout._warnings import PerformanceWarning
    from c2dropout.acceleration import accelerate
    from c2dropout.conversion import to_torch
    from c2dropout.functional.keys.blocks import keyed
    from c2dropout.kernels.mask.key import Key
else:
    # These load at first use, since the `caffe2` alias imports this package in processes that may never want torch.
    _HOMES = {
        "Key": "kernels.mask.key",
        "PerformanceWarning": "_warnings",
        "accelerate": "acceleration",
        "keyed": "functional.keys.blocks",
        "to_torch": "conversion",
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
        found = globals()[name] = getattr(module, name) if name in _HOMES else module
        return found

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

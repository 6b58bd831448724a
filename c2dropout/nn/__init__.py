"""Dropout for PyTorch, as modules. Any other name or submodule is torch.nn's, so this package can stand in for it.

With `always`, a module drops in eval mode too, for Monte Carlo estimates.
"""

import sys
from typing import TYPE_CHECKING

import torch

from c2dropout import functional as functional
from c2dropout.functional.adapters import standing_in
from c2dropout.nn.fused import DropoutAddNorm as DropoutAddNorm
from c2dropout.nn.fused import FusedDropout as FusedDropout
from c2dropout.nn.plain import *  # noqa: F403
from c2dropout.nn.plain import _drop_samples as _drop_samples  # Pickled torch.fx graphs name it here.

if TYPE_CHECKING:
    from torch.nn import *  # type: ignore[assignment, no-redef]  # noqa: F403

    # Some checkers keep the first meaning of a name, and others the last.
    from c2dropout import functional as functional
    from c2dropout.nn.plain import *  # noqa: F403

standing_in.stand_in_for(torch.nn, globals())
sys.modules[f"{__name__}.functional"] = functional
sys.meta_path.insert(0, standing_in.SubmoduleAliases(__name__, "torch.nn"))

"""Dropout for PyTorch, as functions. Any other name is torch.nn.functional's, so this module can stand in for it."""

from typing import TYPE_CHECKING

import torch.nn.functional

from c2dropout.functional.adapters import standing_in
from c2dropout.functional.attention.function import scaled_dot_product_attention as scaled_dot_product_attention
from c2dropout.functional.forms import alpha_dropout as alpha_dropout
from c2dropout.functional.forms import dropout as dropout
from c2dropout.functional.forms import dropout1d as dropout1d
from c2dropout.functional.forms import dropout2d as dropout2d
from c2dropout.functional.forms import dropout3d as dropout3d
from c2dropout.functional.forms import feature_alpha_dropout as feature_alpha_dropout
from c2dropout.functional.forms import keep_mask as keep_mask
from c2dropout.functional.fused import fused_dropout as fused_dropout
from c2dropout.functional.norm import dropout_add_norm as dropout_add_norm
from c2dropout.functional.ops import lowering as _lowering  # noqa: F401

if TYPE_CHECKING:
    from torch.nn.functional import *  # type: ignore[assignment]  # noqa: F403

    # Some checkers keep the first meaning of a name, and others the last.
    from c2dropout.functional.attention.function import scaled_dot_product_attention as scaled_dot_product_attention
    from c2dropout.functional.forms import alpha_dropout as alpha_dropout
    from c2dropout.functional.forms import dropout as dropout
    from c2dropout.functional.forms import dropout1d as dropout1d
    from c2dropout.functional.forms import dropout2d as dropout2d
    from c2dropout.functional.forms import dropout3d as dropout3d
    from c2dropout.functional.forms import feature_alpha_dropout as feature_alpha_dropout

standing_in.stand_in_for(torch.nn.functional, globals())

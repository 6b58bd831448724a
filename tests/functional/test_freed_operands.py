"""An operand whose storage was freed is refused on every path. Torch's own operators would crash on it."""

import itertools
import warnings

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from c2dropout import functional as F
from tests.stress.support import in_new_interpreter
from tests.support import DEVICES

ROLES = {"x": (4, 6), "residual": (4, 6), "weight": (6,), "bias": (6,), "column": (4, 1), "p": ()}
CALLS = [
    lambda x, p: F.dropout(x, p=p),
    lambda x, p: F.dropout(x, p, inplace=True),
    lambda x: F.dropout(x, axes=0),
    lambda x: F.dropout1d(x, 0.2),
    lambda x: F.alpha_dropout(x, 0.5, True),
    lambda x, p: F.fused_dropout(x, p=p),
    lambda x, p, bias, residual: F.fused_dropout(x, p, bias=bias, activation="gelu", residual=residual),
    lambda x, bias, residual: F.fused_dropout(x, bias=bias, residual=residual, inplace=True),
    lambda x, bias, residual: F.fused_dropout(x, training=False, bias=bias, activation="relu", residual=residual),
    lambda x, column: F.fused_dropout(x, bias=column),
    lambda x, column: F.fused_dropout(x, residual=column),
    lambda x, p, residual, weight, bias: F.dropout_add_norm(x, residual, weight, bias, p),
    lambda x, p, bias: torch.ops.c2dropout.fused_dropout.tensor_p(x, p, True, bias),
]


def watched(call, operands):
    with FlopCounterMode(display=False):
        return call(**operands)


def eagerly(call, operands):
    return call(**operands)


def under_vmap(call, operands):
    return torch.vmap(lambda _: call(**operands), randomness="same")(torch.ones(2))


def operand(role, device, transposed=False, dtype=torch.float32):
    made = torch.full(ROLES[role], 0.5, device=device).to(dtype)
    return made.t().contiguous().t() if transposed else made


def forward_passes(device):
    warnings.simplefilter("ignore")
    cases = itertools.product(
        CALLS, (eagerly, watched, under_vmap), (False, True), (torch.float32, torch.complex64), (0, 2)
    )
    for call, way, transposed, dtype, bytes_left in cases:
        roles = call.__code__.co_varnames
        for freed in roles:
            operands = {role: operand(role, device, transposed) for role in roles}
            operands["x"] = operand("x", device, transposed, dtype)
            operands[freed].untyped_storage().resize_(bytes_left)
            with pytest.raises(ValueError, match=f"bytes of storage, but has {bytes_left}"):
                way(call, operands)


def backward_passes(device):
    warnings.simplefilter("ignore")
    for is_norm, freed, create_graph in itertools.product((False, True), range(3), (False, True)):
        x, row, grad = (operand(role, device).requires_grad_() for role in ("x", "weight", "x"))
        if is_norm:
            y, kept = F.dropout_add_norm(x, None, row)
        else:
            y, kept = F.fused_dropout(x, bias=row, activation="gelu"), x
        (kept, row, grad)[freed].untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="bytes of storage, but has 0"):
            torch.autograd.grad(y, (x, row), grad, create_graph=create_graph)


def both_passes(device):
    forward_passes(device)
    backward_passes(device)


@pytest.mark.parametrize("kind", DEVICES)
def test_each_operand_of_each_form(kind):
    in_new_interpreter(both_passes, kind)

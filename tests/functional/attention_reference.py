"""Attention in float64, with the mask from `keep_mask`, and what the tests of attention share.

On a GPU each combination of type, head sizes, causality, kind of mask and `save` is compiled. So tests that are not
about those keep to the defaults here.
"""

import contextlib
import math
from unittest import mock

import torch

from c2dropout import Key
from c2dropout import functional as F
from c2dropout.kernels import attention, plans

KEY, P = Key(12, 40), 0.2
TOLERANCES = {torch.float64: 1e-12, torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
attend = F.scaled_dot_product_attention
torchs = torch.nn.functional.scaled_dot_product_attention


def reference(
    query,
    key,
    value,
    attn_mask=None,
    dropout_p=0.0,
    is_causal=False,
    scale=None,
    enable_gqa=False,
    *,
    dropout_key=KEY,
    kept=None,
):
    """`kept` replaces the mask, for a part of one that is too large to draw."""
    query, key, value = query.double(), key.double(), value.double()
    if enable_gqa:
        heads = torch.arange(query.shape[-3], device=query.device)
        key, value = (each.index_select(-3, heads * each.shape[-3] // len(heads)) for each in (key, value))
    scores = query @ key.mT * (max(query.shape[-1], 1) ** -0.5 if scale is None else scale)
    seen = torch.ones(scores.shape, dtype=torch.bool, device=scores.device)
    seen = seen.tril() if is_causal else seen
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        seen = seen & attn_mask
    elif attn_mask is not None:
        seen, scores = seen & (attn_mask != -math.inf), scores + attn_mask.double().clamp(min=-1e300)
    weights = scores.masked_fill(~seen, -1e300).softmax(-1) * seen
    kept = F.keep_mask(scores.shape, dropout_p, dropout_key, device=scores.device) if kept is None else kept
    return weights * kept.to(scores.device) * (1 / (1 - dropout_p) if dropout_p < 1 else 0) @ value


def operands(device, dtype=torch.float32, *, batch=2, heads=4, queries=24, keys=40, size=16, groups=None):
    """A query, a key and a value, as the transposed views that projections give."""
    shapes = [(batch, queries, heads, size), *[(batch, keys, groups or heads, size)] * 2]
    return [torch.randn(shape).to(device, dtype).transpose(1, 2).requires_grad_() for shape in shapes]


def outcome(function, tensors, *arguments, seed=1, **options):
    """The result, and the gradient for each tensor that needs one."""
    torch.manual_seed(seed)
    output = function(*tensors, *arguments, **options)
    # Every type holds these exactly.
    weights = torch.randint(-8, 9, output.shape, generator=torch.Generator().manual_seed(2)).to(output) / 8
    leaves = [each for each in tensors if each is not None and each.requires_grad]
    return [output.detach(), *(torch.autograd.grad(output, leaves, weights) if leaves else ())]


def assert_near(actual, expected, dtype=torch.float32, floor=1):
    """Each tensor is within the type's rounding, relative to its largest element or to `floor`."""
    for ours, theirs in zip(actual, expected, strict=True):
        largest = max(theirs.abs().max().item() if theirs.numel() else 0, floor)
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=TOLERANCES[dtype] * largest)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def check(tensors, p=P, save="auto", function=attend, **options):
    """Compares values and gradients with the reference. `tensors` may end with an attention mask."""
    actual = outcome(function, tensors, dropout_p=p, dropout_key=KEY, save=save, **options)
    assert actual[0].dtype is tensors[0].dtype
    assert_near(actual, outcome(reference, tensors, dropout_p=p, **options), tensors[0].dtype)
    return actual


@contextlib.contextmanager
def fusing(expected=True):
    """Fails unless the kernels were used within it, or with False, if they were."""
    plans.runner.plans.clear()
    with mock.patch.object(attention, "plan_forward", wraps=attention.plan_forward) as planner:
        yield
    assert planner.called == expected

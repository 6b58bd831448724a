"""The kernels of recurrent layers against autograd's account of the same layers in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from c2dropout.kernels import plans
from c2dropout.kernels.layers import cells, recurrent

KINDS = ["lstm", "gru", "linear_gru", "tanh", "relu"]
FORGET_BIAS = 0.5


def random_values(kind, steps, batch, width):
    wide, states = cells.GATES[kind] * width, 1 + (kind == "lstm")
    return dict(
        input=torch.randn(steps, batch, wide),
        weights=torch.randn(wide, width) / width,
        bias=torch.randn(wide),
        factors=torch.randn(steps, batch, width),
        initial=torch.randn(states, batch, width),
        dlast=torch.randn(states, batch, width),
        dall=torch.randn(states, steps, batch, width),
    )


def next_states(kind, given, states, weights, bias, fed):
    h, recurrent_part = states[0], fed @ weights.t() + bias
    sums = (given + recurrent_part).chunk(cells.GATES[kind], 1)
    if kind == "lstm":
        c = (sums[1] + FORGET_BIAS).sigmoid() * states[1] + sums[0].sigmoid() * sums[3].tanh()
        return [sums[2].sigmoid() * c.tanh(), c]
    if kind in ("tanh", "relu"):
        return [getattr(torch, kind)(sums[0])]
    reset, update = sums[0].sigmoid(), sums[1].sigmoid()
    last = (
        reset * recurrent_part.chunk(3, 1)[2]
        if kind == "linear_gru"
        else ((reset * fed) @ weights.t() + bias).chunk(3, 1)[2]
    )
    return [update * h + (1 - update) * (given.chunk(3, 1)[2] + last).tanh()]


def by_autograd(kind, values, lengths, drop_states, has_factors):
    v = {name: value.double().requires_grad_() for name, value in values.items()}
    history = [v["initial"]]
    for t, step in enumerate(v["input"]):
        fed = history[-1][0] * v["factors"][t] if has_factors else history[-1][0]
        new = torch.stack(next_states(kind, step, history[-1], v["weights"], v["bias"], fed))
        ended = torch.zeros(1, 1, dtype=torch.bool) if lengths is None else (lengths <= t)[:, None]
        history.append(torch.where(ended, 0 * history[-1] if drop_states else history[-1], new))
    states = torch.stack(history, 1)
    loss = (states[:, 1:] * v["dall"]).sum() + (states[:, -1] * v["dlast"]).sum()
    wanted = [v[name] for name in ("input", "weights", "bias", "initial")]
    return [each.detach().float() for each in (states, *torch.autograd.grad(loss, wanted, materialize_grads=True))]


def by_kernels(kind, values, lengths, drop_states, has_factors, device, dtype=torch.float32):
    v = {name: value.to(device, dtype, copy=True) for name, value in values.items()}
    options = v["factors"] if has_factors else None, None if lengths is None else lengths.to(device)
    settings = cells.Settings(kind, FORGET_BIAS, drop_states)
    work, tape = recurrent.forward(settings, v["input"], list(v["initial"]), v["weights"], v["bias"], *options)
    found = [torch.full_like(v[name], torch.nan) for name in ("input", "weights", "bias")]
    results = recurrent.Gradients(found[0], *(each.chunk(3 if "gru" in kind else 1) for each in found[1:]))
    for step in work + recurrent.backward(tape, list(v["dlast"]), list(v["dall"]), results):
        step()
    return [each.cpu().float() for each in (torch.stack(tape.histories), *found, v["dlast"])]


def check_layer(kind, shape, has_lengths, drop_states, has_factors, device, dtype=torch.float32):
    values = random_values(kind, *shape)
    arguments = kind, values, torch.randint(shape[0] + 1, shape[1:2]) if has_lengths else None, drop_states, has_factors
    torch.testing.assert_close(by_kernels(*arguments, device, dtype), by_autograd(*arguments), rtol=1e-4, atol=1e-4)


SHAPES = st.tuples(st.integers(0, 6), st.sampled_from([1, 2, 3, 7, 21, 40]), st.sampled_from([1, 7, 48, 131]))
CASES = st.tuples(SHAPES, st.booleans(), st.booleans(), st.booleans())


@pytest.mark.sanitize
@pytest.mark.parametrize("kind", KINDS)
@given(case=CASES)
def test_the_kernels_equal_autograd(where, kind, case):
    plans.runner.plans.clear()
    check_layer(kind, *case, where)
    assert plans.runner.plans or not case[0][0]


@pytest.mark.parametrize("kind", KINDS)
@given(case=CASES)
def test_the_same_through_aten(kind, case):
    check_layer(kind, *case, "cpu", torch.float64)
    assert not plans.runner.plans


@pytest.mark.parametrize("kind", KINDS)
def test_padding_is_never_read(where, kind):
    values, lengths = random_values(kind, 5, 3, 9), torch.tensor([5, 2, 0])
    expected = by_kernels(kind, values, lengths, False, True, where)
    values["input"][torch.arange(5)[:, None] >= lengths] = torch.nan
    torch.testing.assert_close(by_kernels(kind, values, lengths, False, True, where), expected, rtol=0, atol=0)


def test_activations_are_accurate_over_the_whole_range(where):
    sizes = torch.cat(
        [torch.logspace(-30, 30, 5000), torch.linspace(0, 100, 5000), torch.tensor([torch.inf, torch.nan])]
    )
    x = torch.cat([sizes, -sizes])
    given, state = x.repeat(4).view(1, 1, -1).to(where), torch.zeros(1, 1, len(x), device=where)
    values = cells.Values(state, state.clone(), state, state.clone(), given, gates=torch.empty_like(given))
    cells.cell(cells.Settings("lstm"), values)(0)
    expected = torch.cat([x.double().sigmoid().repeat(3), x.double().tanh()])
    torch.testing.assert_close(values.gates.view(-1).cpu().double(), expected, rtol=5e-7, atol=1e-34, equal_nan=True)


def test_values_that_do_not_fit_reach_no_kernel():
    state = torch.zeros(2, 2, 4)
    values = cells.Values(state, state.clone(), state, state.clone(), torch.zeros(2, 2, 16))
    for name, wrong in dict(input=torch.zeros(2, 2, 15), c=state[:, :1], lengths=torch.zeros(1).long()).items():
        with pytest.raises(ValueError, match=f"the {name} must be contiguous"):
            cells.cell(cells.Settings("lstm"), values._replace(**{name: wrong}))(0)
    with pytest.raises(IndexError, match="no such time step"):
        cells.cell(cells.Settings("lstm"), values)(2)

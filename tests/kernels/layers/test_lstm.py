"""The fused LSTM cells against the same steps in float64, by ATen on the CPU."""

import functools
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from c2dropout import PerformanceWarning, _torch
from c2dropout.kernels.backends import cpu
from c2dropout.kernels.layers import lstm


@pytest.fixture(params=[*cpu.instruction_sets(), pytest.param("cuda", marks=pytest.mark.cuda)])
def where(request, monkeypatch):
    if request.param == "cuda":
        return "cuda"
    monkeypatch.setattr(lstm, "backend_for", lambda device: cpu.CpuBackend(request.param))
    return "cpu"


@pytest.fixture(autouse=True)
def no_shapes_used(monkeypatch):
    monkeypatch.setattr(lstm, "_onednn_shapes", set())


def random_values(steps, batch, width):
    state, sequence = (batch, width), (steps, batch, width)
    shapes = [(steps, batch, 4 * width), *[(steps + 1, *state)] * 2, (4 * width, width), sequence]
    values = [torch.randn(shape) for shape in (*shapes, state, state, sequence, sequence)]
    values[3] /= width
    return values


def both_passes(values, lengths, drop_states, device, dtype, has_factors=True):
    gates, h, c, weight, factors, *slopes = (each.to(device, dtype, copy=True) for each in values)
    factors = factors if has_factors else None
    tape = lstm.Tape(gates, h, c, None if lengths is None else lengths.to(device), 1, drop_states)
    found = lstm.LstmGradients(torch.empty_like(gates), *slopes)
    lstm.forward(tape, weight, factors)
    lstm.backward(tape, found, weight, factors)
    return [each.cpu().float() for each in (tape.h, tape.c, found.gates, found.h, found.c)]


@pytest.mark.sanitize
@given(st.integers(0, 3), st.integers(1, 9), st.sampled_from([1, 7, 48, 301]), st.booleans(), st.booleans())
def test_equals_float64(where, steps, batch, width, has_lengths, drop_states):
    values = random_values(steps, batch, width)
    lengths = torch.randint(steps + 2, [batch]) if has_lengths else None
    expected = both_passes(values, lengths, drop_states, "cpu", torch.float64)
    torch.testing.assert_close(both_passes(values, lengths, drop_states, where, torch.float32), expected)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
@pytest.mark.parametrize("has_factors", [False, True])
@pytest.mark.parametrize(
    ("is_amd", "enabled", "batch", "width", "calls"),
    [
        *[(True, True, batch, width, 6) for batch, width in ((4, 256), (21, 301), (128, 256))],
        *[(True, True, batch, width, 0) for batch, width in ((3, 256), (4, 255), (129, 256))],
        (True, False, 4, 256, 0),
        (False, True, 4, 256, 0),
    ],
)
def test_onednn_takes_large_products_on_amd(monkeypatch, is_amd, enabled, batch, width, calls, has_factors):
    spy = mock.Mock(wraps=_torch.onednn_linear)
    monkeypatch.setattr(_torch, "onednn_linear", spy)
    monkeypatch.setattr(lstm, "_is_amd_with_avx512", lambda: is_amd)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", enabled)
    # A finished sequence carries its gradient through a step, so the product must add to it.
    values, lengths = random_values(3, batch, width), torch.arange(batch) % 5
    passes = functools.partial(both_passes, values, lengths, False, "cpu", has_factors=has_factors)
    torch.testing.assert_close(passes(torch.float32), passes(torch.float64))
    assert spy.call_count == calls


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_onednn_gets_only_contiguous_weights(monkeypatch):
    monkeypatch.setattr(lstm, "_is_amd_with_avx512", lambda: True)
    wider = torch.empty(1024, 512)
    assert lstm._suits_onednn(wider, 4)
    assert not lstm._suits_onednn(wider[:, :256], 4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_onednn_meets_a_bounded_number_of_shapes(monkeypatch):
    shapes = []

    def recording(x, weight):
        shapes.append((*x.shape, len(weight)))
        return x @ weight.t()

    def check(batch, width):
        passes = functools.partial(both_passes, random_values(1, batch, width), None, False, "cpu")
        torch.testing.assert_close(passes(torch.float32), passes(torch.float64))

    monkeypatch.setattr(_torch, "onednn_linear", recording)
    monkeypatch.setattr(lstm, "_is_amd_with_avx512", lambda: True)
    monkeypatch.setattr(lstm, "_FEWEST_WEIGHTS_FOR_ONEDNN", 0)
    for batch in range(4, 129):
        check(batch, 2)
    assert (len(shapes), len(set(shapes))) == (2 * 125, 2 * 20)
    with pytest.warns(PerformanceWarning, match="further shapes use MKL"):
        for width in range(3, 100):
            check(5, width)
    assert len(set(shapes)) == 2 * 64
    shapes.clear()
    check(100, 2)
    assert len(shapes) == 2


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
def test_the_processor_is_the_one_that_the_system_reports(monkeypatch, capability):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    assert lstm._is_amd_with_avx512.__wrapped__() == (is_amd and capability == "AVX512")


def test_activations_are_accurate_over_the_whole_range(where):
    sizes = torch.cat(
        [torch.logspace(-30, 30, 5000), torch.linspace(0, 100, 5000), torch.tensor([torch.inf, torch.nan])]
    )
    x = torch.cat([sizes, -sizes])
    gates, state = x.repeat(4).view(1, 1, -1).to(where), torch.zeros(2, 1, len(x), device=where)
    lstm.forward(lstm.Tape(gates, state, state.clone(), None, 0, False), None)
    expected = torch.cat([x.double().sigmoid().repeat(3), x.double().tanh()])
    torch.testing.assert_close(gates.view(-1).cpu().double(), expected, rtol=5e-7, atol=1e-34, equal_nan=True)


def test_a_tape_that_does_not_fit_reaches_no_kernel():
    state = torch.zeros(3, 2, 4)
    for gates, c, lengths in [(torch.zeros(2, 2, 15), state, None), (torch.zeros(2, 2, 16), state[:, :1], None)]:
        with pytest.raises(ValueError, match="must be contiguous"):
            lstm.forward(lstm.Tape(gates, state, c, lengths, 0, False), None)
    with pytest.raises(ValueError, match="the lengths must be"):
        lstm.forward(lstm.Tape(torch.zeros(2, 2, 16), state, state, torch.zeros(1).long(), 0, False), None)

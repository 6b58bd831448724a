"""Nothing that would mislead a kernel gets as far as one."""

import os

import pytest
import torch

from c2dropout import kernels
from c2dropout._warnings import PerformanceWarning
from c2dropout.kernels import Key
from c2dropout.kernels.backends import cpu
from tests.support import run_python

KEY = Key(0)


def without_storage():
    tensor = torch.ones(64)
    tensor.untyped_storage().resize_(16)
    return tensor


def bits(size):
    return torch.zeros(size, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: kernels.draw(x, 1.5, KEY), "p must be between 0 and 1, got 1.5"),
        (lambda x: kernels.draw(x, float("nan"), KEY), "got nan"),
        (lambda x: kernels.draw(x, "0.5", KEY), "p must be a number"),
        (lambda x: kernels.draw(x, 0.5, 7), "key must be a Key"),
        (lambda x: kernels.draw(x.numpy(), 0.5, KEY), "plain torch.Tensor, got ndarray"),
        (lambda x: kernels.draw(x.long(), 0.5, KEY), "got torch.int64"),
        (lambda x: kernels.draw(x.to_sparse(), 0.5, KEY), "dense tensor"),
        (lambda x: kernels.draw(without_storage(), 0.5, KEY), "needs 256 bytes of storage, but has 16"),
        (lambda x: kernels.draw(x, 0.5, KEY, out=without_storage()), "needs 256 bytes"),
        (lambda x: kernels.draw(x, 0.5, KEY, out=x[:63]), r"output must be float32 \[64\] on cpu"),
        (lambda x: kernels.draw(x, 0.5, KEY, out=x.half()), "output must be float32"),
        (lambda x: kernels.draw(x, 0.5, KEY, out=x.to("meta")), "output must be a dense tensor with memory.*on meta"),
        (lambda x: kernels.draw(x[:60], 0.5, KEY, out=x[4:]), "share no memory"),
        (lambda x: kernels.draw(x, 0.5, KEY, bits=bits(7)), r"uint8 \[8\]"),
        (lambda x: kernels.draw(x, 0.5, KEY, bits=bits(16)[::2]), "contiguous"),
        (lambda x: kernels.draw(x, 0.5, KEY, bits=x.view(torch.uint8)[:8]), "share no memory"),
        (lambda x: kernels.apply(x, 0.5, None), "got None"),
        (lambda x: kernels.apply(x, 0.5, bits(8).bool()), "uint8"),
        (
            lambda x: kernels.draw(torch.frombuffer(bytearray(20), dtype=x.dtype, offset=1, count=4), 0.5, KEY),
            "multiple",
        ),
    ],
)
def test_bad_calls_name_their_cause_and_write_nothing(call, message):
    x = torch.ones(64)
    with pytest.raises((TypeError, ValueError), match=message):
        call(x)
    assert (x == 1).all()


def test_another_device_gets_the_portable_back_end_and_one_warning():
    kernels.backend_for.cache_clear()
    with pytest.warns(PerformanceWarning, match="no kernel for mps devices") as caught:
        names = [kernels.backend_for(torch.device("mps")).name for _ in range(2)]
    assert (len(caught), names) == (1, ["portable"] * 2)


@pytest.mark.parametrize("name", [*cpu.instruction_sets(), "sse9"])
def test_an_instruction_set_can_be_forced(name):
    done = run_python("-m", "c2dropout", "info", env={**os.environ, "C2DROPOUT_ISA": name}, check=False)
    if name == "sse9":
        assert done.returncode == 1
        assert "C2DROPOUT_ISA must be one of baseline" in done.stderr
    else:
        assert f"instruction set  {name} " in done.stdout

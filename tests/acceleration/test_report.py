"""handle.report()."""

import contextlib
import json

import pytest
import torch

from tests.acceleration.support import accelerated, large, saved_storages
from tests.functional.support import TRACER_WARNINGS, leaf, seeded, traced

T = torch.nn.functional
pytestmark = pytest.mark.filterwarnings(*TRACER_WARNINGS)


def test_it_counts_calls_from_the_handles_start_to_its_end(capsys):
    x = leaf(1, 2, 64, 64)
    with accelerated() as outer:
        T.dropout(x)
        with accelerated() as inner:
            T.dropout(T.dropout(x * 1, inplace=True), 0.0)
            T.dropout(x[0, 0, 0]), T.dropout(x.as_subclass(type("Picture", (torch.Tensor,), {})))
            T.scaled_dot_product_attention(x, x, x, dropout_p=0.1), T.scaled_dot_product_attention(x, x, x)
            T.scaled_dot_product_attention(*[x[..., :4, :].double()] * 3, dropout_p=0.1)
        T.dropout(x)
    assert outer.report()["taken"]["dropout"] == 3
    capsys.readouterr()
    report = inner.report()
    assert report == json.loads(json.dumps(report))
    assert report["taken"] == {"dropout": 1, "scaled_dot_product_attention": 1}
    assert report["left"] == {
        "dropout": {"torch is faster on a tensor this small": 2, "there is no kernel for a Picture": 1},
        "scaled_dot_product_attention": {"there is no kernel for torch.float64": 1},
    }
    printed = capsys.readouterr().out
    assert "2  dropout: torch is faster on a tensor this small" in printed
    assert f"Bytes not saved for backward: {report['bytes_not_saved']:,}" in printed


@pytest.mark.parametrize(
    "call",
    [
        T.dropout,
        lambda x: T.dropout(x * 1, inplace=True),
        lambda x: T.alpha_dropout(x.half(), training=True),
        T.dropout2d,
        torch.no_grad()(T.dropout),
        lambda x: T.scaled_dot_product_attention(x, x, x, dropout_p=0.1),
    ],
)
def test_the_bytes_are_those_that_autograd_no_longer_saves(device, call):
    x = leaf(2, 2, 1024, 32, device=device)
    with saved_storages() as theirs:
        _ = call(x)
    with accelerated(at_any_size=True) as handle, saved_storages() as ours:
        _ = call(x)
    # Attention also differs by tensors that are linear in the length.
    slack = 4 * x.nbytes if handle.report()["taken"].get("scaled_dot_product_attention") else 0
    assert abs(handle.report()["bytes_not_saved"] - (sum(theirs.values()) - sum(ours.values()))) <= slack


class Watcher(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        return operator(*arguments, **(options or {}))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("view", [lambda x: x, torch.t, lambda x: x[:, ::2], lambda x: x[:1].expand(64, -1)])
def test_a_watcher_changes_neither_the_result_nor_the_report(device, dtype, mode, view):
    x, found = view(leaf(64, 2048, device=device).to(dtype)), []
    for watcher in (contextlib.nullcontext(), Watcher()):
        with accelerated(at_any_size=True) as handle, mode(), watcher:
            found.append((seeded(T.dropout, x), handle.report()))
    (usual, report), (watched, same) = found
    assert torch.equal(usual, watched) and usual.requires_grad == watched.requires_grad
    assert report == same and report["taken"] == {"dropout": 1}


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_calls_count_at_every_run_with_their_sizes():
    compiled, size = traced(lambda x: T.dropout(x) + T.dropout(x[:8]).sum(), dynamic=True), large("cpu")
    with accelerated():
        compiled(leaf(size))
    with accelerated() as handle:
        compiled(leaf(2 * size)), compiled(leaf(6 * size))
    report = handle.report()
    assert (report["taken"], list(report["left"]["dropout"].values())) == ({"dropout": 2}, [2])
    assert report["bytes_not_saved"] == 7 * size

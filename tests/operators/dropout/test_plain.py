"""Dropout and DropoutGrad as operators, on each device and engine."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from c2dropout import core, workspace
from c2dropout.testing import GradientChecker
from c2dropout.testing import hypothesis_test_util as hu
from tests.spec import mask_stream
from tests.support import (
    DTYPES,
    assert_rate,
    assert_same_bits,
    option_for,
    reference_mask,
    reference_values,
    run_operator,
)

ONES = np.ones(10, np.float32)


def dropout_net(engine="DEFAULT", in_place=False, inputs=("x",), **arguments):
    """Y = Dropout(X) with its gradient, created but not yet run. Returns the net and the names of Y and dX."""
    net = core.Net("net")
    y, _ = net.Dropout(list(inputs), ["x" if in_place else "y", "mask"], engine=engine, **{"is_test": 0, **arguments})
    gradients = net.AddGradientOperators({y: "x_grad" if in_place else "dy"})
    workspace.CreateNet(net, input_blobs=[*inputs, "x_grad" if in_place else "dy"])
    return net, y, gradients["x"]


def served_by_cudnn(device, engine, dtype=torch.float32):
    return (device, engine) == ("cuda", "CUDNN") and dtype is not torch.bfloat16


@pytest.mark.sanitize
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(
    shape=st.lists(st.integers(0, 17), max_size=3),
    ratio=st.floats(0.0625, 0.9375, width=32),
    seed=st.integers(0, 2**32 - 1),
)
def test_forward_and_backward_follow_the_mask(device, engine, dtype, in_place, shape, ratio, seed):
    x, dy = torch.randn(2, *shape, dtype=torch.float64).to(dtype)
    net, y, dx = dropout_net(engine, in_place, ratio=ratio, random_seed=seed)
    workspace.FeedBlob("x", x)
    workspace.FeedBlob("x_grad" if in_place else "dy", dy)
    workspace.RunNet(net)

    mask = workspace.FetchBlob("mask")
    assert (mask.dtype, mask.shape) == (np.bool_, x.shape)
    by_cudnn = served_by_cudnn(device, engine, dtype) and x.numel() > 0
    assert [use.engine for use in workspace.engines_used(net)] == ["CUDNN" if by_cudnn else "DEFAULT"] * 2
    for name, source in ((y, x), (dx, dy)):
        actual, expected = workspace.fetch_tensor(name).cpu(), reference_values(source, mask, ratio)
        if by_cudnn:
            torch.testing.assert_close(actual, expected, rtol=2e-3 if dtype is torch.float16 else 1e-6, atol=1e-7)
        else:
            assert_same_bits(actual, expected)
    if not by_cudnn:
        assert np.array_equal(mask, reference_mask(shape, ratio, mask_stream.operator_seed(seed, "mask")))


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(x=hu.tensor(min_dim=0, max_dim=3, max_value=3), ratio=st.floats(0.05, 0.8), is_test=st.booleans())
def test_gradient_checks_at_real_ratios(device, engine, dtype, in_place, x, ratio, is_test):
    op = core.CreateOperator(
        "Dropout", "x", ["x" if in_place else "y", "mask"], ratio=ratio, is_test=is_test, engine=engine
    )
    # The loss is quadratic, so a step long enough to rise above half precision's rounding is still exact.
    step, threshold = {torch.float16: (1, 0.02), torch.bfloat16: (1, 0.2)}.get(dtype, (0.05, 1e-3))
    right, gradient, estimate = GradientChecker(step, threshold).CheckSimple(op, [torch.tensor(x).to(dtype)], 0, [0])
    assert right, (gradient, estimate)


class TestInCaffe2Style(hu.HypothesisTestCase):
    @given(x=hu.tensor(max_value=3), in_place=st.booleans(), engine=st.sampled_from(["", "CUDNN"]), **hu.gcs)
    def test_test_mode_is_the_identity(self, x, in_place, engine, gc, dc):
        op = core.CreateOperator("Dropout", ["x"], ["x" if in_place else "y"], ratio=0.4, engine=engine, is_test=True)
        self.assertDeviceChecks(dc, op, [x], [0])
        self.assertGradientChecks(gc, op, [x], 0, [0])
        self.assertReferenceChecks(gc, op, [x], lambda x: [x], ensure_outputs_are_inferred=True)

    @given(x=hu.tensor(max_value=3), ratio=st.floats(0.1, 0.8), **hu.gcs)
    def test_training_agrees_between_devices(self, x, ratio, gc, dc):
        op = core.CreateOperator("Dropout", ["x"], ["y", "mask"], ratio=ratio, is_test=False)
        self.assertDeviceChecks(dc, op, [x], [0, 1], threshold=0)
        self.assertGradientChecks(gc, op, [x], 0, [0], ensure_outputs_are_inferred=True)


def test_a_fifth_is_dropped_and_the_mask_is_one_bit_each(device, engine):
    y, mask = run_operator("Dropout", [np.ones(100_001, np.float32)], 2, ratio=0.2, is_test=0, engine=engine)
    assert np.unique(y).tolist() == pytest.approx([0, 1.25])
    assert np.array_equal(y != 0, mask)
    assert_rate(~mask, 0.2)
    assert workspace.GetBlobSizeBytes("out1") == 12_501


def test_the_default_ratio_is_a_half(device, engine):
    assert_rate(run_operator("Dropout", [np.ones(50_000, np.float32)], 2, is_test=0, engine=engine)[1], 0.5)


@pytest.mark.parametrize("ratio", [0, 0.0, 1e-6, 1 - 1e-9, 1, 1.0])
def test_ratios_at_the_edges(device, engine, ratio):
    net, y, dx = dropout_net(engine, ratio=ratio, random_seed=1)
    workspace.blobs["x"] = workspace.blobs["dy"] = np.ones(2**25 if ratio == 1e-6 else 1000, np.float32)
    workspace.RunNet(net)
    mask = workspace.FetchBlob("mask")
    assert_rate(~mask, float(np.float32(ratio)))
    assert ratio != 1e-6 or not mask.all()
    for name in (y, dx):
        np.testing.assert_allclose(workspace.FetchBlob(name), mask, rtol=2e-6)


@pytest.mark.parametrize("k", range(1, 8))
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_fed_tensors_at_any_alignment(device, engine, dtype, k):
    net, y, dx = dropout_net(engine, ratio=0.5)
    x = torch.randn(4100, device=device).to(dtype)[k : k + 4088]
    workspace.feed_tensor("x", x)
    workspace.feed_tensor("dy", x)
    workspace.RunNet(net)
    for name in (y, dx):
        assert torch.equal(workspace.fetch_tensor(name), x * workspace.fetch_tensor("mask") * 2)


@pytest.mark.filterwarnings("ignore::c2dropout._warnings.PerformanceWarning")
def test_the_mask_does_not_depend_on_the_layout(device, engine):
    x, results = torch.randn(4, 5, 6, 7, device=device), []
    layouts = [x, x.contiguous(memory_format=torch.channels_last), x.mT.contiguous().mT, x.repeat(1, 1, 1, 2)[..., :7]]
    for forward, backward in zip(layouts, reversed(layouts), strict=True):
        net, y, dx = dropout_net(engine, ratio=0.3, random_seed=5)
        workspace.feed_tensor("x", forward)
        workspace.feed_tensor("dy", backward)
        workspace.RunNet(net)
        results += workspace.FetchBlobs([y, dx])
    assert all(np.array_equal(result, results[0]) for result in results)


def test_test_mode_copies_and_leaves_the_mask_unwritten(device, engine):
    net, y, dx = dropout_net(engine, is_test=1)
    workspace.blobs["x"] = workspace.blobs["dy"] = ONES
    workspace.RunNet(net)
    assert list(net.Proto().op[1].input) == ["dy"]
    assert np.array_equal(workspace.FetchBlobs([y, dx]), [ONES, ONES])
    assert workspace.fetch_tensor(y).data_ptr() != workspace.fetch_tensor("x").data_ptr()
    assert workspace.FetchBlob("mask") == b"mask, uninitialized"
    workspace.RunOperatorOnce(
        core.CreateOperator("DropoutGrad", ["dy", "mask"], "named_mask", is_test=1, engine=engine)
    )
    assert np.array_equal(workspace.FetchBlob("named_mask"), ONES)


def test_test_mode_in_place_touches_nothing(device, engine):
    workspace.FeedBlob("x", ONES)
    before = workspace.fetch_tensor("x")
    version = before._version
    workspace.RunOperatorOnce(core.CreateOperator("Dropout", "x", ["x", "mask"], is_test=1, engine=engine))
    assert (workspace.fetch_tensor("x").data_ptr(), before._version) == (before.data_ptr(), version)


@pytest.mark.sanitize
def test_the_gradient_takes_a_fed_bool_mask(device, engine):
    dy, mask = np.arange(35, dtype=np.float32).reshape(5, 7), np.arange(35).reshape(5, 7) % 3 > 0
    assert np.array_equal(run_operator("DropoutGrad", [dy, mask], ratio=0.75, engine=engine)[0], dy * mask * 4)


def test_the_engines_read_each_others_masks(device, engine):
    y, _ = run_operator("Dropout", [np.ones(1001, np.float32)], 2, ratio=0.75, is_test=0, engine=engine)
    other = "DEFAULT" if engine == "CUDNN" else "CUDNN"
    workspace.RunOperatorOnce(core.CreateOperator("DropoutGrad", ["in0", "out1"], "dx", ratio=0.75, engine=other))
    assert np.array_equal(workspace.FetchBlob("dx"), y)


def test_other_operators_see_a_bool_mask(device, engine):
    _, mask = run_operator("Dropout", [np.ones((3, 7), np.float32)], 2, is_test=0, engine=engine)
    workspace.RunOperatorOnce(core.CreateOperator("Concat", ["out1", "out1"], "both", axis=0))
    assert np.array_equal(workspace.FetchBlob("both"), np.concatenate([mask, mask]))
    assert workspace.FetchBlob("both").dtype == np.bool_


def test_ratio_and_mode_from_blobs_reach_the_gradient_through_the_mask(device, engine):
    net = core.Net("net")
    y, _ = net.Dropout(["x", "ratio", "is_test"], ["y", "mask"], engine=engine, ratio=0.1, is_test=1)
    net.ConstantFill([], "ratio", value=0.9)
    dx = net.AddGradientOperators([y])["x"]
    workspace.FeedBlob("x", np.ones(10_000, np.float32))
    workspace.CreateNet(net, input_blobs=["ratio", "is_test"])
    for ratio, is_test in [(0.5, False), (0.75, False), (0.75, True), (0, False), (0.5, False)]:
        workspace.FeedBlob("ratio", np.float32(ratio), option_for("cpu"))
        workspace.FeedBlob("is_test", np.array([is_test]))
        workspace.RunNet(net)
        mask, dropped = workspace.FetchBlob("mask"), 0 if is_test else ratio
        assert_rate(~mask, dropped)
        assert np.array_equal(workspace.FetchBlobs([y, dx]), [mask / (1 - dropped)] * 2)
    workspace.FeedBlob("ratio", np.float32(2))
    with pytest.raises(RuntimeError, match=r"ratio must be between 0 and 1, got 2\.0"):
        workspace.RunNet(net)


@pytest.mark.parametrize(
    ("outputs", "arguments", "message"),
    [
        (["y", "m"], {"ratio": 1.5}, "ratio must be between 0 and 1, got 1.5"),
        (["y", "m"], {"ratio": -0.25, "is_test": 1}, "ratio must be between 0 and 1, got -0.25"),
        (["y", "m"], {"ratio": float("nan")}, "ratio must be between 0 and 1, got nan"),
        (["y", "m"], {"ratio": "half"}, "ratio must be a number, got a string"),
        (["y", "m"], {"is_test": "no"}, "is_test must be true or false, got a string"),
        (["y"], {}, 'training needs a second output for the mask, such as "_y_mask"'),
        (["y", "x"], {}, 'cannot write output 1 over input 0, "x"'),
        (["y", "y"], {}, "the outputs must be different blobs, got ['y', 'y']"),
        (["a", "b", "c"], {}, "takes 1 to 2 outputs, got 3"),
    ],
)
def test_bad_definitions_fail_at_creation(device, engine, outputs, arguments, message):
    net = core.Net("train")
    net.Dropout(net.Relu("w", "x"), outputs, engine=engine, **{"is_test": 0, **arguments})
    with pytest.raises(core.OperatorError) as caught:
        workspace.CreateNet(net, input_blobs=["w"])
    assert str(caught.value) == f'Dropout (operator 1 of net "{net.Name()}"): {message}'
    assert (workspace.Blobs(), workspace.Nets()) == (["w"], [])


@pytest.mark.parametrize(
    ("kind", "inputs", "message"),
    [
        ("Dropout", [np.arange(4)], "must be float16, bfloat16, float32 or float64, got torch.int64"),
        ("DropoutGrad", [ONES], "needs the mask as its second input"),
        ("DropoutGrad", [ONES, ONES], "must come from Dropout or be a bool tensor, got torch.float32"),
        ("DropoutGrad", [ONES, np.ones((2, 5), bool)], r"must have shape \[2, 5\], got \[10\]"),
    ],
)
def test_bad_inputs_are_named(device, engine, kind, inputs, message):
    with pytest.raises(core.OperatorError, match=message):
        run_operator(kind, inputs, 2 if kind == "Dropout" else 1, is_test=0, engine=engine)


def test_a_misspelt_argument_is_refused_and_others_are_not():
    leaked = {
        "order": "NCHW",
        "use_cudnn": 1,
        "cudnn_exhaustive_search": 0,
        "exhaustive_search": 1,
        "ws_nbytes_limit": 9,
    }
    run_operator("Dropout", [ONES], 2, is_test=0, comment="anything", **leaked)
    with pytest.raises(core.OperatorError, match="raito; did you mean ratio"):
        run_operator("Dropout", [ONES], 2, is_test=0, raito=0.1)


def test_test_mode_leaves_torchs_generator_alone(device, engine):
    before = torch.get_rng_state()
    run_operator("Dropout", [ONES], 2, is_test=1, engine=engine)
    assert torch.equal(torch.get_rng_state(), before)

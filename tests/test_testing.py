"""The checkers pass what is right, and fail what is wrong."""

import os
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from c2dropout import core, workspace
from c2dropout.testing import DeviceChecker, GradientChecker, NetGradientChecker
from c2dropout.testing import hypothesis_test_util as hu
from tests.support import option_for

X = np.linspace(0.5, 1.5, 24, dtype=np.float32).reshape(4, 6)
DROPOUT = core.CreateOperator("Dropout", "x", ["y", "mask"], ratio=0.25, is_test=0)


def gradient_operator(kind, *inputs, **arguments):
    return core.CreateOperator(kind, inputs, "x_grad", **arguments)


@pytest.mark.parametrize(
    ("grad_ops", "right"),
    [
        (None, True),
        ([gradient_operator("DropoutGrad", "y_grad", "mask", ratio=0.25)], True),
        ([gradient_operator("DropoutGrad", "y_grad", "mask", ratio=0.3)], False),
        ([gradient_operator("Copy", "y_grad")], False),
        ([gradient_operator("Scale", "y_grad", scale=1 / 0.75)], False),
        ([gradient_operator("Scale", "y_grad", scale=float("nan"))], False),
        ([gradient_operator("SumElements", "y_grad")], False),
        (
            [
                core.CreateOperator("Dropout", "x", ["other", "other_mask"], ratio=0.25, is_test=0),
                gradient_operator("DropoutGrad", "y_grad", "other_mask"),
            ],
            False,
        ),
    ],
    ids=["registered", "by hand", "wrong ratio", "unscaled", "no mask", "nan", "wrong shape", "another mask"],
)
def test_a_wrong_gradient_fails_the_checker(device, engine, grad_ops, right, monkeypatch):
    monkeypatch.delenv("CAFFE2_FULL_GRAD_CHECK")
    workspace.FeedBlob("x", np.float32(7))
    op = core.CreateOperator("Dropout", "x", ["y", "mask"], ratio=0.25, is_test=0, engine=engine)
    assert GradientChecker(0.05, 0.005, option_for(device)).CheckSimple(op, [X], 0, [0], grad_ops)[0] is right
    assert (workspace.Blobs(), workspace.FetchBlob("x")) == (["x"], 7)


@pytest.mark.parametrize("stop", [False, True])
def test_the_net_checker(device, stop):
    net = core.Net("net")
    hidden = net.Dropout("x", ["h", "mask"], is_test=0)[0].Tanh()
    y = net.Mul([hidden, net.StopGradient("x") if stop else "x"], "y")
    if stop:
        with pytest.raises(AssertionError, match="but differences give"):
            NetGradientChecker.Check(net, [y], {"x": X}, "x", 1e-2, 1e-2)
    else:
        NetGradientChecker.Check(net, [y], {"x": X}, "x", 1e-2, 1e-2)
    assert len(net.Proto().op) == 3 + stop


@pytest.mark.parametrize("seed", range(20))
def test_a_forgotten_mask_is_caught_wherever_the_dropped_elements_are(seed, monkeypatch):
    monkeypatch.delenv("CAFFE2_FULL_GRAD_CHECK")
    checker, forgetful = (
        GradientChecker(0.05, 0.005, option_for("cpu", seed)),
        [gradient_operator("Scale", "y_grad", scale=4 / 3)],
    )
    x = np.maximum(np.tile(X, 3) - 0.7, 0)
    assert checker.CheckSimple(DROPOUT, [x], 0, [0])[0] and not checker.CheckSimple(DROPOUT, [x], 0, [0], forgetful)[0]


@pytest.mark.parametrize("scale", [1.0, 2.0])
def test_an_integer_input_moves_by_whole_steps(scale):
    op, grad_ops = (
        core.CreateOperator("Cast", "x", "y", to=core.DataType.FLOAT),
        [gradient_operator("Scale", "y_grad", scale=scale)],
    )
    assert GradientChecker(0.05, 0.005).CheckSimple(op, [np.arange(-2, 3)], 0, [0], grad_ops)[0] is (scale == 1)


def test_nets_are_compared_by_outputs_and_gradients(device):
    def compare(second):
        nets = [core.Net("plain"), core.Net("other")]
        outputs = [[nets[0].Sqr("x", "y")], [nets[1].Mul(["x", second(nets[1])], "z")]]
        NetGradientChecker.CompareNets(nets, outputs, [0], ["x"], {"x": X}, threshold=1e-6)

    compare(lambda net: "x")
    with pytest.raises(AssertionError, match="output 0 differs"):
        compare(lambda net: net.Tanh("x"))
    with pytest.raises(AssertionError, match='gradient of "x" differs'):
        compare(lambda net: net.StopGradient("x"))


def test_the_device_checker(device, caplog):
    net = core.Net("net")
    net.extend_ops([DROPOUT])
    same = DeviceChecker(0, [option_for("cpu"), option_for(device)])
    different = DeviceChecker(0.1, [option_for("cpu", seed=1), option_for(device, seed=2)])
    assert same.CheckSimple(DROPOUT, [X], [0, 1]) and same.CheckNet(net, {"x": X})
    assert not different.CheckSimple(DROPOUT, [X], [0]) and not different.CheckNet(net, {"x": X}, ignore=["y"])
    assert '"mask" is' in caplog.text


@pytest.mark.usefixtures("scratch_registry")
class TestAssertions(hu.HypothesisTestCase):
    square = core.CreateOperator("Sqr", "x", "y")

    def test_reference_checks(self):
        def check(power, factor):
            self.assertReferenceChecks(
                hu.cpu_do,
                self.square,
                [X],
                lambda x: [x**power],
                output_to_grad="y",
                grad_reference=lambda dy, outputs, inputs: [factor * dy * inputs[0]],
            )

        check(2, 2)
        self.assertRaisesRegex(AssertionError, '"y" differs', check, 3, 2)
        self.assertRaisesRegex(AssertionError, '"x_grad" differs', check, 2, 1)

    def test_values_to_spare_are_left_out_and_missing_ones_fail(self):
        self.assertReferenceChecks(hu.cpu_do, self.square, [X, None], lambda x, unused: [x * x, "unchecked"])
        self.assertGradientChecks(hu.cpu_do, self.square, [X, None], 0, [0])
        self.assertDeviceChecks([hu.cpu_do] * 2, self.square, [X, None], [0])
        with self.assertRaisesRegex(AssertionError, "too few outputs"):
            self.assertReferenceChecks(hu.cpu_do, DROPOUT, [X], lambda x: [x])
        assert self.ws.blobs == {} and self.make_tempdir().is_dir()

    @given(
        sorted_ids=hu.segmented_tensor(allow_empty=True),
        by_lengths=hu.lengths_tensor(2, 3),
        sparse=hu.sparse_lengths_tensor(allow_empty=True),
    )
    def test_segment_strategies(self, sorted_ids, by_lengths, sparse):
        (data, ids), (rows, lengths), (table, indices, counts) = sorted_ids, by_lengths, sparse
        assert len(ids) == len(data) and set(np.diff(ids)) <= {0, 1} and not ids[:1].any()
        assert lengths.sum() == len(rows) and len(lengths) in (2, 3) and lengths.dtype == ids.dtype == np.int32
        assert counts.sum() == len(table[indices])

    def test_a_wrong_shape_rule_fails(self):
        core.register_operator("Lies", inputs=1, outputs=1, shapes=lambda args, x: [x.t()])(
            lambda op: op.outputs[0].copy
        )
        lies = core.CreateOperator("Lies", "x", "y")
        with self.assertRaisesRegex(AssertionError, "is inferred"):
            self.assertReferenceChecks(hu.cpu_do, lies, [X], lambda x: [x], ensure_outputs_are_inferred=True)
        with self.assertLogs(level="WARNING"), mock.patch.dict(os.environ, CAFFE2_ASSERT_SHAPEINFERENCE="0"):
            self.assertReferenceChecks(hu.cpu_do, lies, [X], lambda x: [x])

    def test_gradient_and_device_checks(self):
        with self.assertRaisesRegex(AssertionError, "but differences give"):
            self.assertGradientChecks(hu.cpu_do, DROPOUT, [X], 0, [0], [gradient_operator("Copy", "y_grad")])
        with self.assertRaisesRegex(AssertionError, "different results"):
            self.assertDeviceChecks([option_for("cpu", 1), option_for("cpu", 2)], DROPOUT, [X], [1])

    def test_validation_and_errors(self):
        seen = {}
        self.assertValidationChecks(hu.cpu_do, DROPOUT, [X], seen.update)
        assert list(seen) == ["x", "y", "mask"]
        self.assertRunOpRaises(hu.cpu_do, DROPOUT, [np.arange(3)], regexp="int64")
        self.assertRaises(AssertionError, self.assertRunOpRaises, hu.cpu_do, DROPOUT, [X])

    @given(
        pair=hu.tensors(2, min_dim=2, max_dim=3, min_value=2, max_value=4),
        row=hu.tensor1d(3, 6, np.int32),
        wide=hu.tensor(elements=st.floats(0.1, 0.9)),
        value=hu.floats(0.1, 0.9),
    )
    def test_strategies(self, pair, row, wide, value):
        assert pair[0].shape == pair[1].shape and pair[0].ndim in (2, 3) and set(pair[0].shape) <= {2, 3, 4}
        assert pair[0].dtype == wide.dtype == np.float32 and abs(pair[0]).max() <= 1
        assert row.dtype == np.int32 and 3 <= len(row) <= 6
        assert float(np.float32(value)) == value

"""An argument that an operator does not follow is refused if it asks for another result, and accepted if not."""

import numpy as np
import pytest
import torch

from c2dropout import core
from tests.support import option_for, run_operator


def reals(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


X, W, B, MATRIX, ROWS = reals(1, 2, 5, 5), reals(2, 2, 3, 3), reals(2), reals(2, 2), np.array([1, 0])
WINDOWED = [("Conv", [X, W], {}), ("ConvTranspose", [X, W], {}), ("MaxPool", [X], {"kernel": 3})]

# The operator, its inputs and usual arguments, then one more that is harmless, and one that is not.
CASES = [
    *(
        (*windowed, {name: harmless}, {name: harmless + 1}, f"{name}={harmless + 1} has no effect without .*{other}")
        for windowed in WINDOWED
        for name, other, harmless in [
            ("stride_h", "stride_w", 1),
            ("stride_w", "stride_h", 1),
            ("dilation_w", "dilation_h", 1),
            ("pad_t", "pad_r", 0),
        ]
    ),
    ("ConvTranspose", [X, W], {"stride": 2}, {"adj_h": 0}, {"adj_h": 1}, "adj_h=1 has no effect without adj_w"),
    ("Conv", [X, W], {}, {"kernel_w": 3}, {"kernel_w": 2}, "kernel_w=2 has no effect without kernel_h"),
    ("Conv", [X, W], {"stride": 2}, {"stride_h": 2}, {"stride_h": 1}, "stride_h=1 contradicts stride;"),
    ("Conv", [X, W], {"strides": [1, 2]}, {"stride_w": 2}, {"stride_w": 1}, "stride_w=1 contradicts strides"),
    ("Conv", [X, W], {"strides": [2, 2]}, {"stride": 2}, {"stride": 1}, "stride=1 contradicts strides"),
    ("Conv", [X, W], {"pad": 1}, {"pad_l": 1}, {"pad_l": 0}, "pad_l=0 contradicts pad;"),
    ("MaxPool", [X], {"kernel": 2}, {"kernel_h": 2}, {"kernel_h": 2, "kernel_w": 3}, "kernel_w=3 contradicts kernel"),
    *(
        (kind, inputs, {}, {"float16_compute": False}, {"float16_compute": True}, "float16_compute is not supported")
        for kind, inputs in [("FC", [MATRIX, MATRIX, B]), ("Conv", [X, W]), ("ConvTranspose", [X, W])]
    ),
    ("Conv", [X, W, B], {}, {"no_bias": 0}, {"no_bias": 1}, "has a bias as its third input"),
    ("ConvTranspose", [X, W], {"stride": 3}, {"legacy_pad": 2}, {"legacy_pad": 2, "adj": 1}, "legacy_pad=1 to get"),
    *(
        (f"Reduce{kind}", [X], {}, {"num_reduce_dims": 1}, {"num_reduce_dims": 2}, "write num_reduce_dim$")
        for kind in ("FrontSum", "BackMean", "BackMax")
    ),
    ("Add", [MATRIX, B], {}, {"axis": -1}, {"axis": 0}, "need broadcast=1"),
    ("Add", [X, B], {"broadcast": 1, "axis_str": "C"}, {"axis": 1}, {"axis": 2}, "axis=2 contradicts axis_str"),
    ("Gather", [MATRIX, -ROWS], {}, {"wrap_indices": 1}, {"wrap_indices": 0}, "between 0 and 1, got -1"),
    ("SparseToDense", [ROWS, MATRIX, MATRIX], {}, {"output_first_dim": 2}, {"output_first_dim": 3}, "contradicts"),
    ("SoftmaxWithLoss", [X, ROWS[:1]], {"outputs": 2}, {"only_loss": 1, "spatial": 0}, {"spatial": 1}, "NCHW2NHWC"),
]


@pytest.mark.parametrize(("kind", "inputs", "usual", "harmless", "harmful", "message"), CASES)
def test_only_a_value_that_matters_is_refused(kind, inputs, usual, harmless, harmful, message):
    expected = run_operator(kind, inputs, **usual)[-1]
    np.testing.assert_array_equal(run_operator(kind, inputs, **usual, **harmless)[-1], expected)
    with pytest.raises(core.OperatorError, match=message):
        run_operator(kind, inputs, **usual, **harmful)


@pytest.mark.parametrize(
    ("usual", "beside"),
    [
        ({"global_pooling": 1}, {"kernel": 3}),
        ({"global_pooling": 1}, {"kernel_h": 3}),
        ({"kernel": 3}, {"float16_compute": 1, "deterministic": 1}),
        ({"kernel": 3, "pad": 0}, {"pad_t": 0, "pad_l": 0, "pad_b": 1, "pad_r": 1}),
    ],
)
def test_what_caffe2_writes_beside_a_pools_arguments_is_accepted(usual, beside):
    np.testing.assert_array_equal(*(run_operator("MaxPool", [X], **usual, **more) for more in ({}, beside)))


@pytest.mark.cuda
def test_a_deterministic_convolution_needs_torchs_switch():
    (expected,) = run_operator("Conv", [X, W], deterministic=1)
    with core.DeviceScope(option_for("cuda")):
        with pytest.raises(core.OperatorError, match=r"cudnn\.deterministic = True"):
            run_operator("Conv", [X, W], deterministic=1)
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            np.testing.assert_allclose(run_operator("Conv", [X, W], deterministic=1)[0], expected, rtol=1e-5)

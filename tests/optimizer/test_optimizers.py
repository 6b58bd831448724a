"""What the recorded cases cannot show: bad input, CUDA graphs, and where the optimizers differ from Caffe2's."""

import numpy as np
import pytest

from c2dropout import brew, core, model_helper, optimizer, workspace
from c2dropout.core.errors import OperatorError
from c2dropout.initializers import Initializer, PseudoFP16Initializer, ReversePseudoFP16Initializer
from tests.support import option_for, run_operator

X, RATE, COUNT, ROWS = np.ones((3, 2), np.float32), np.float32([0.1]), np.int64([1]), np.int32([0, 2, 0])


def summed(*kinds, sparse=False, scale=1.0):
    """A model with a weight of ones for each initializer, whose gradients are all `scale`."""
    model, terms = model_helper.ModelHelper(), []
    for position, kind in enumerate(kinds):
        term = model.create_param(f"p{position}", [3, 2], kind("ConstantFill", value=1.0), "WEIGHT")
        term = model.Gather([term, "rows"]) if sparse else term
        terms.append(model.HalfToFloat(term) if kind is PseudoFP16Initializer else term)
    model.AddGradientOperators([model.Scale(model.Sum(terms), "y", scale=scale)])
    return model


def train(model, steps=1, **options):
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net, True, **options)
    workspace.RunNet(model.net, steps)
    return np.array(workspace.FetchBlobs(model.params))


def test_weight_decay_keeps_out_of_a_shared_gradient(device):
    model = summed(Initializer, Initializer)
    assert model.param_to_grad["p0"] == model.param_to_grad["p1"]
    model.weights.pop()
    optimizer.add_weight_decay(model, 0.5)
    optimizer.build_sgd(model, 0.1)
    np.testing.assert_allclose(train(model), [0.85 * X, 0.9 * X], rtol=1e-6)


def test_two_weight_decays_keep_their_own_factors(device):
    model = summed(Initializer)
    for factor in (0.5, 0.25):
        optimizer.add_weight_decay(model, factor)
    optimizer.build_sgd(model, 0.1)
    np.testing.assert_allclose(train(model), [0.825 * X], rtol=1e-6)


@pytest.mark.parametrize("first", [0, 1])
def test_both_precisions_descend_without_momentum(device, first):
    model = summed(*[PseudoFP16Initializer, Initializer, PseudoFP16Initializer][first:])
    optimizer.build_multi_precision_sgd(model, 0.25, allow_lr_injection=True)
    assert np.all(train(model) == 0.75)


def test_steps_too_small_for_float16_add_up(device):
    model = summed(PseudoFP16Initializer)
    optimizer.build_multi_precision_sgd(model, 2**-14)
    trained = train(model, 16)
    assert trained.dtype == np.float16
    assert np.all(trained == 1 - 2**-10)


def test_the_norm_of_large_float16_gradients_is_finite(device):
    model = summed(PseudoFP16Initializer, scale=1000.0)
    optimizer.build_multi_precision_sgd(model, 0.5, max_gradient_norm=6**0.5)
    np.testing.assert_allclose(train(model), [0.5 * X], rtol=1e-3)


def test_the_reverse_initializer_makes_a_float16_copy(device):
    model = summed(ReversePseudoFP16Initializer)
    assert train(model).dtype == np.float32
    copy = workspace.FetchBlob(model.get_param_info("p0").blob_copy[core.DataType.FLOAT16])
    np.testing.assert_array_equal(copy, X.astype(np.float16), strict=True)


def test_adagrad_infers_the_shape_that_weight_decay_needs():
    model = model_helper.ModelHelper()
    for name, shape in (("vector", [2]), ("matrix", [1, 2])):
        model.AddParameter(model.param_init_net.ConstantFill([], name, shape=shape, value=1.0))
    model.AddGradientOperators([model.Sqr(param) for param in model.params])
    optimizer.build_adagrad(model, 0.1, weight_decay=1.0)
    for net in (model.param_init_net, model.net):
        workspace.RunNetOnce(net)
    assert [workspace.FetchBlob(f"{param}_squared_sum").max() for param in model.params] == [4, 9]


@pytest.mark.parametrize(
    ("builder", "sparse", "state"),
    [
        *(("build_adagrad", sparse, "p0_squared_sum") for sparse in (False, True)),
        *(("build_adam", sparse, "p0_second_moment") for sparse in (False, True)),
        ("build_rms_prop", False, "p0_grad_o"),
    ],
)
def test_shapes_are_inferred_through_an_update(builder, sparse, state):
    model = summed(Initializer, sparse=sparse)
    getattr(optimizer, builder)(model, 0.1)
    shapes, _ = workspace.InferShapesAndTypes([model.param_init_net, model.net], {"rows": [5]})
    assert shapes["p0"] == shapes[state] == [3, 2]


def test_adam_on_a_gpu_reads_one_copy_of_the_counter():
    with core.DeviceScope(option_for("cuda")):
        model = summed(Initializer, Initializer)
        optimizer.build_adam(model, 0.1)
    (copy,) = (op for op in model.Proto().op if op.type == "CopyFromCPUInput")
    assert [op.input[-1] for op in model.Proto().op if op.type == "Adam"] == [copy.output[0]] * 2


@pytest.mark.cuda
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("builder", ["build_adagrad", "build_adam", "build_rms_prop", "build_multi_precision_sgd"])
def test_a_cuda_graph_takes_the_same_steps(builder):
    with core.DeviceScope(option_for("cuda")):
        model = summed(PseudoFP16Initializer if "precision" in builder else Initializer)
        optimizer.add_weight_decay(model, 0.1)
        getattr(optimizer, builder)(model, 0.1, policy="cosine", period=5)
        np.testing.assert_allclose(train(model, 15, cuda_graph=True), train(model, 15), rtol=1e-5)


@pytest.mark.parametrize(
    ("builder", "kind", "settings", "message"),
    [
        ("add_weight_decay", Initializer, {}, 'needs a dense gradient, and that of "p0" is sparse'),
        ("build_rms_prop", Initializer, {}, 'needs a dense gradient, and that of "p0" is sparse'),
        ("build_multi_precision_sgd", PseudoFP16Initializer, {}, '"p0" needs a dense gradient'),
        ("build_adagrad", Initializer, {"decay": 0.9}, 'decay must be 1, since "p0" has a sparse gradient'),
        ("build_yellowfin", Initializer, {}, 'needs a dense gradient, and that of "p0" is sparse'),
        ("build_adadelta", Initializer, {"decay": -1}, "decay must not be negative"),
        ("build_adagrad", Initializer, {"counter_halflife": 5}, "does not support counter_halflife"),
        ("build_adagrad", Initializer, {"lars": 0.5, "weight_decay": 0.1}, "cannot be used together"),
        ("build_adam", Initializer, {"enableRAdam": True, "rowWise": True}, "takes only one of"),
        ("build_adam", Initializer, {"epsilon": float("nan")}, "epsilon must not be negative, got nan"),
    ],
)
def test_bad_settings(builder, kind, settings, message):
    with pytest.raises(ValueError, match=message):
        getattr(optimizer, builder)(summed(kind, sparse=True), 0.1, **settings)


@pytest.mark.parametrize("builder", ["add_weight_decay", "build_adagrad", "build_adam", "build_rms_prop"])
def test_negative_factors_and_missing_gradients(builder):
    with pytest.raises(ValueError, match="must not be negative"):
        getattr(optimizer, builder)(summed(Initializer), -0.1)
    model = model_helper.ModelHelper()
    brew.fc(model, "x", "y", 2, 2)
    with pytest.raises(RuntimeError, match="call AddGradientOperators first"):
        getattr(optimizer, builder)(model, 0.1)


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "arguments", "message"),
    [
        ("Adagrad", [X, X[:2], X, RATE], 2, {}, "must have one shape and type"),
        ("Adagrad", [X, X, X, X], 2, {}, "the learning rate must have one element"),
        ("Adagrad", [X, X, X, RATE], 2, {"epsilon": -1.0}, "epsilon must not be negative"),
        ("SparseAdagrad", [X, X, ROWS + 1, X, RATE], 2, {}, "indices"),
        ("SparseAdagrad", [X, X, ROWS, X[:2], RATE], 2, {}, "3 rows of"),
        ("SparseAdagrad", [X, X, ROWS, X.astype(np.float16), RATE], 2, {}, "must have the parameter's type"),
        ("SparseAdagrad", [X, X, ROWS, X, RATE], 2, {"decay": 0.5}, "decay must be 1"),
        ("Adam", [*[X.astype(np.float16)] * 4, RATE, COUNT], 3, {}, "must be float32 or float64"),
        ("Adam", [X, X, X, X, RATE, RATE], 3, {}, "the iteration must be int32 or int64"),
        ("Adam", [X, X, X, X, RATE, COUNT], 3, {"beta1": 1.0}, "beta1 must be less than 1"),
        ("Adadelta", [X, X, X[:2], X, RATE], 3, {}, "must have one shape and type"),
        ("SparseAdadelta", [X, X, X, ROWS + 1, X, RATE], 3, {}, "indices"),
        ("RowWiseSparseAdagrad", [X, RATE, ROWS, X, RATE], 2, {}, "a value for each of 3 rows"),
        ("Wngrad", [X, X, X, RATE], 2, {}, "must have one element"),
        ("Ftrl", [X, X, X], 2, {}, "must have shape"),
        ("RmsProp", [X, X, X, RATE], 3, {"decay": 1.5}, r"decay must be in \[0, 1\]"),
        ("FloatToHalf", [ROWS], 1, {}, "must be torch.float32, got torch.int32"),
        ("HalfToFloat", [X], 1, {}, "must be torch.float16, got torch.float32"),
    ],
)
def test_bad_operator_inputs(device, kind, inputs, outputs, arguments, message):
    with pytest.raises(OperatorError, match=message):
        run_operator(kind, inputs, outputs, **arguments)


@pytest.mark.parametrize(
    ("policy", "arguments", "message"),
    [
        ("slope", {"num_iter_1": 5, "num_iter_2": 5}, "less than num_iter_2"),
        ("cyclical", {"stepsize": 2, "base_lr": 0.0}, "base_lr must not be 0"),
        ("cosine", {"t_mult": 0.0}, "t_mult must be positive"),
        ("cosine", {"period": 2, "t_mult": 0.5}, "the periods end before iteration 9"),
        ("compositeCosine", {"cosine_period": 0}, "cosine_period must be positive"),
        ("composite", {"sub_policy_num_iters": [3, 0]}, "must list positive lengths"),
        (
            "composite",
            {"sub_policy_num_iters": [3], "sub_policy_0_policy": "step"},
            "sub_policy_0_.*stepsize is required",
        ),
        ("composit", {}, "did you mean composite"),
    ],
)
def test_bad_policies(policy, arguments, message):
    with pytest.raises(OperatorError, match=message):
        run_operator("LearningRate", [9 * COUNT], policy=policy, **{"base_lr": 1.0, **arguments})

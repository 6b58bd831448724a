"""ModelHelper, brew and the optimizer together."""

import numpy as np
import pytest

from c2dropout import brew, core, model_helper, optimizer, workspace
from c2dropout.initializers import Initializer
from c2dropout.parameter_info import ParameterTags
from tests.support import option_for, run_python


@pytest.mark.parametrize(
    ("in_model", "in_scope", "in_call", "expected"),
    [
        ({}, {}, {}, "CUDNN"),
        ({"use_cudnn": False}, {}, {}, "DEFAULT"),
        ({"use_cudnn": False}, {"use_cudnn": True}, {}, "CUDNN"),
        ({}, {"use_cudnn": True}, {"use_cudnn": False}, "DEFAULT"),
        ({}, {}, {"engine": "DEFAULT"}, "DEFAULT"),
        ({}, {}, {"engine": "CUDNN", "use_cudnn": False}, "CUDNN"),
        ({}, {"engine": "DEFAULT"}, {}, "DEFAULT"),
        ({}, {"engine": "CUDNN"}, {"use_cudnn": False}, "DEFAULT"),
    ],
)
def test_the_call_beats_the_scope_which_beats_the_model(in_model, in_scope, in_call, expected):
    model = model_helper.ModelHelper(arg_scope=in_model)
    with brew.arg_scope([brew.dropout], is_test=False, **in_scope):
        assert brew.dropout(model, "x", "y", **in_call) == "y"
    (op,) = model.Proto().op
    assert (op.engine, op.output) == (expected, ["y", "_y_mask"])


def test_arguments_may_be_positional_or_all_keywords():
    model = model_helper.ModelHelper()
    brew.dropout(model, "x", "y", False, is_test=True)
    brew.dropout(model=model, blob_in="x", blob_out="z", is_test=True)
    assert [op.engine for op in model.Proto().op] == ["DEFAULT", "CUDNN"]
    with pytest.raises(TypeError, match="takes a ModelHelper first, got Net"):
        brew.dropout(model.net, "x", "y", is_test=True)


def test_is_test_is_required_even_without_asserts():
    code = "from c2dropout import brew, model_helper; brew.dropout(model_helper.ModelHelper(), 'x', 'y')"
    assert "AssertionError: brew.dropout needs is_test" in run_python("-O", "-c", code, check=False).stderr


def test_a_registered_helper_gets_the_defaults_that_it_can_take(monkeypatch):
    monkeypatch.setattr(brew, "_helpers", dict(brew._helpers))

    def layout(model, width=1, order=None):
        return width, order

    assert not brew.has_helper(layout)
    brew.Register(layout)
    model = model_helper.ModelHelper()
    with brew.arg_scope(brew.layout, width=2), brew.arg_scope([layout], order="NHWC"):
        assert brew.layout(model) == (2, "NHWC")
    assert brew.layout(model) == (1, "NCHW")
    with pytest.raises(AttributeError, match="has a layout already"):
        brew.Register(layout)
    with pytest.raises(AttributeError, match="no helper nothing"):
        brew.nothing(model)


def test_parameters_by_scope_and_kind():
    model = model_helper.ModelHelper()
    for name in ("a", "ab"):
        with core.NameScope(name):
            brew.fc(model, "x", "fc", 2, 2)
            model.create_param("mean", [2], Initializer("ConstantFill"), ParameterTags.COMPUTED_PARAM)
            assert model.GetParams() == [f"{name}/fc_w", f"{name}/fc_b"]
    assert model.GetAllParams("a") == ["a/fc_w", "a/fc_b", "a/mean"]
    assert model.get_param_info("a/fc_w").shape == [2, 2]
    assert model.create_param("a/fc_b", [2], Initializer("XavierFill")) == "a/fc_b"
    assert len(model.params) == 4
    with pytest.raises(ValueError, match=r"has shape \[2\] already"):
        model.create_param("a/fc_b", [3], Initializer("XavierFill"))


def test_the_order_of_steps_is_checked():
    model = model_helper.ModelHelper()
    y = brew.fc(model, "x", "y", 2, 2)
    with pytest.raises(RuntimeError, match="call AddGradientOperators first"):
        optimizer.build_sgd(model, 0.1)
    model.AddGradientOperators([y])
    with pytest.raises(RuntimeError, match="already"):
        model.AddGradientOperators([y])
    with pytest.raises(ValueError, match="learning rate must not be negative"):
        optimizer.build_sgd(model, -0.1)


def test_iterations_count_once_a_step_within_a_name_scope(device):
    model = model_helper.ModelHelper()
    with core.NameScope("s"):
        brew.iter(model, "own")
        model.AddGradientOperators([brew.fc(model, model.ConstantFill([], "x", shape=[1, 2]), "y", 2, 2)])
        optimizer.build_sgd(model, 0.1)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net, 3)
    assert np.array_equal(workspace.FetchBlobs(["s/own", "s/optimizer_iteration"]), [[3], [3]])


def test_parameters_that_share_a_gradient_blob_take_equal_steps():
    model = model_helper.ModelHelper()
    params = [model.create_param(name, [2], Initializer("ConstantFill")) for name in "ab"]
    model.AddGradientOperators([brew.sum(model, params, "y")])
    optimizer.build_sgd(model, 0.5, momentum=0.5, nesterov=False)
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    assert np.array_equal(workspace.FetchBlobs(params), [[-0.5] * 2] * 2)


def train_on_digits(engine, move_to_gpu=False):
    """The losses of 150 steps, and then the accuracy on other images."""
    images, labels = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    models = [model_helper.ModelHelper(name="mlp", init_params=not is_test) for is_test in (False, True)]
    for is_test, m in enumerate(models):
        h = brew.relu(m, brew.fc(m, "x", "fc1", 64, 512), "relu1")
        h = brew.dropout(m, h, "drop1", ratio=0.3, is_test=is_test, use_cudnn=engine == "CUDNN")
        prob, loss = m.net.SoftmaxWithLoss([brew.fc(m, h, "fc2", 512, 10), "label"], ["prob", "loss"])
        brew.accuracy(m, [prob, "label"], "accuracy")
        if not is_test:
            m.AddGradientOperators([loss])
            optimizer.build_sgd(m, 0.1, momentum=0.9, max_gradient_norm=5)
        for net in (m.net, m.param_init_net):
            net.set_rand_seed(1, sequence_seed=False)
        if move_to_gpu:
            m.RunAllOnGPU()
        workspace.RunNetOnce(m.param_init_net)
        workspace.CreateNet(m.net, input_blobs=["x", "label"])

    def run(model, rows):
        option = option_for("cuda") if move_to_gpu else None
        workspace.FeedBlob("x", (images[rows] / 16).astype(np.float32), option)
        workspace.FeedBlob("label", labels[rows].astype(np.int32), option)
        workspace.RunNet(model.net)
        return workspace.FetchBlobs(["loss", "accuracy"])

    losses = [run(models[0], rows)[0] for rows in np.random.default_rng(0).integers(1200, size=(150, 64))]
    used = {use.engine for use in workspace.engines_used(models[0].net) if "Dropout" in use.operator}
    return losses, run(models[1], slice(1200, None))[1], used


def test_a_net_learns_real_data(device, engine):
    losses, accuracy, used = train_on_digits(engine)
    assert np.mean(losses[-10:]) < 0.15 < 2 < losses[0]
    assert accuracy > 0.9
    assert used == {engine if device == "cuda" else "DEFAULT"}


@pytest.mark.cuda
def test_a_seeded_net_takes_the_same_steps_on_the_gpu():
    on_cpu = train_on_digits("DEFAULT")[0]
    np.testing.assert_allclose(train_on_digits("DEFAULT", move_to_gpu=True)[0][:20], on_cpu[:20], rtol=1e-3)


def test_shapes_are_inferred_without_the_labels_type():
    model = model_helper.ModelHelper()
    model.AddGradientOperators([model.SoftmaxWithLoss([brew.fc(model, "x", "y", 3, 5), "label"], 2)[1]])
    shapes, _ = workspace.InferShapesAndTypes([model.param_init_net, model.net], {"x": [2, 3], "label": [2]})
    assert shapes["y_grad"] == [2, 5]


def test_depth_concat_is_concat():
    models = [model_helper.ModelHelper(arg_scope={"order": "NHWC"}) for _ in range(2)]
    for model, helper in zip(models, (brew.concat, brew.depth_concat), strict=True):
        assert helper(model, ["a", "b"], "y") == "y"
    assert models[0].Proto().op == models[1].Proto().op


def test_prelu_follows_the_models_order(device):
    model = model_helper.ModelHelper(arg_scope={"order": "NHWC"})
    brew.prelu(model, "x", "y", 2, ("GivenTensorFill", {"values": [0.5, 2.0]}))
    workspace.FeedBlob("x", -np.ones((1, 2, 1, 2), np.float32))
    workspace.RunNetOnce(model.GetCompleteNet())
    assert workspace.FetchBlob("y").ravel().tolist() == [-0.5, -2, -0.5, -2]


@pytest.mark.parametrize("size", [3, np.int64(3)])
def test_a_parameters_shape_may_be_one_size(size):
    model = model_helper.ModelHelper()
    assert model.create_param("p", size, Initializer("XavierFill")) == model.create_param("p", [3], Initializer())
    workspace.RunNetOnce(model.param_init_net)
    assert workspace.FetchBlob("p").shape == (3,)


@pytest.mark.parametrize("init", ["XavierFill", "ab", ("XavierFill",), ({}, "XavierFill"), Initializer("XavierFill")])
@pytest.mark.parametrize(
    ("helper", "sizes", "argument"),
    [
        *(
            (helper, sizes, argument)
            for helper, sizes in [
                ("fc", [2, 2]),
                ("conv", [2, 2, 1]),
                ("conv_transpose", [2, 2, 1]),
                ("elementwise_linear", [2]),
            ]
            for argument in ("weight_init", "bias_init")
        ),
        ("prelu", [2], "slope_init"),
    ],
)
def test_an_init_that_is_not_a_pair_is_explained(helper, sizes, argument, init):
    with pytest.raises(TypeError, match="an init must be a fill operator and its arguments"):
        getattr(brew, helper)(model_helper.ModelHelper(), "x", "y", *sizes, **{argument: init})


def test_weight_decay_needs_gradients():
    brew.fc(model := model_helper.ModelHelper(), "x", "y", 2, 2)
    with pytest.raises(ValueError, match='"y_w" has no dense gradient'):
        brew.add_weight_decay(model, 0.1)


def decayed_gradients(model):
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    return [workspace.FetchBlob(model.param_to_grad[weight]).item() for weight in model.weights]


def constant_weight(model, name, value):
    return model.create_param(name, [1], Initializer("ConstantFill", value=value), ParameterTags.WEIGHT)


def test_weight_decay_keeps_to_its_name_scope():
    model = model_helper.ModelHelper()
    weights = [constant_weight(model, name, 2.0) for name in ("cpu_0/w", "cpu_1/w", "cpu_1/inner/w")]
    model.AddGradientOperators([weight.SumElements() for weight in map(model.net.Copy, weights)])
    for replica in ("cpu_0", "cpu_1"):
        with core.NameScope(replica):
            brew.add_weight_decay(model, 0.25)
    assert decayed_gradients(model) == [1.5, 1.5, 1]


def test_weight_decay_gives_each_term_of_a_sum_its_own_gradient():
    model = model_helper.ModelHelper()
    total = model.net.Sum([constant_weight(model, "a", 2.0), constant_weight(model, "b", 4.0)], "total")
    model.AddGradientOperators([total.SumElements()])
    brew.add_weight_decay(model, 0.25)
    assert decayed_gradients(model) == [1.5, 2]


def test_weight_decay_twice_uses_both_factors():
    model = model_helper.ModelHelper()
    model.AddGradientOperators([model.net.SumElements(constant_weight(model, "w", 2.0))])
    for factor in (0.25, 1):
        brew.add_weight_decay(model, factor)
    assert decayed_gradients(model) == [3.5]


def test_a_shape_may_be_the_argument_of_a_fill():
    model, fill = model_helper.ModelHelper(), core.CreateOperator("XavierFill", [], "w", shape=[2, 3])
    assert model.get_param_info(model.create_param("w", fill.arg[0], Initializer("XavierFill"))).shape == [2, 3]

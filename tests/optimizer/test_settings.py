"""Each setting of an optimizer takes effect, or is refused."""

import numpy as np
import pytest
import torch

from c2dropout import brew, core, model_helper, optimizer, workspace
from c2dropout.core.errors import OperatorError
from c2dropout.initializers import Initializer, PseudoFP16Initializer
from tests.optimizer.test_optimizers import COUNT, X, summed, train
from tests.support import run_operator

BUILDERS = ["build_sgd", "build_multi_precision_sgd", "build_adagrad", "build_adam", "build_rms_prop"]


@pytest.mark.parametrize("builder", BUILDERS)
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"polcy": "exp"}, "no argument polcy; did you mean policy"),
        ({"policy": "step", "step_size": 2, "gamma": 0.5}, "did you mean stepsize"),
        ({"weight_decy": 0.1}, "no argument weight_decy"),
        ({"max_grad_norm": 1.0}, "did you mean max_gradient_norm"),
        ({"dampening": 0.5}, "no argument dampening, and nor has any learning rate policy"),
        ({"stepsize": 1, "gamma": 0.9}, "gamma belongs to a learning rate policy, and none is named"),
    ],
)
def test_a_keyword_that_nothing_would_read_is_refused(builder, keywords, message):
    with pytest.raises(TypeError, match=message):
        getattr(optimizer, builder)(summed(Initializer), 0.1, **keywords)


@pytest.mark.parametrize("builder", BUILDERS)
@pytest.mark.parametrize(
    "keywords",
    [
        {"policy": "fixed", "stepsize": 1, "gamma": 0.9},
        {"stepsize": 1, "gamma": 1.0},
        {"momentum": 0, "weight_decay": 0.0, "dampening": None},
    ],
)
def test_a_keyword_that_asks_for_nothing_is_accepted(builder, keywords):
    results = []
    for settings in (keywords, {}):
        getattr(optimizer, builder)(model := summed(Initializer), 0.1, **settings)
        results.append(train(model, 2))
    assert np.array_equal(*results)


def test_an_optimizer_object_refuses_its_builders_keywords():
    model = summed(Initializer)
    with pytest.raises(TypeError, match=r"no argument max_gradient_norm; the build_\* functions take it"):
        optimizer.SgdOptimizer(max_gradient_norm=1)(model.net, model.param_init_net, model.get_param_info("p0"))


@pytest.mark.parametrize("builder", ["build_sgd", "build_adam", "build_rms_prop"])
def test_weight_decay_is_that_of_add_weight_decay(device, builder):
    by_keyword, by_function = summed(Initializer, Initializer), summed(Initializer, Initializer)
    getattr(optimizer, builder)(by_keyword, 0.1, weight_decay=3.0)
    optimizer.add_weight_decay(by_function, 3.0)
    getattr(optimizer, builder)(by_function, 0.1)
    assert np.array_equal(train(by_keyword, 5), train(by_function, 5))


@pytest.mark.parametrize("kind", [Initializer, PseudoFP16Initializer])
def test_sgd_decays_as_torchs_does(device, kind):
    model, param = summed(kind), torch.ones(3, 2, requires_grad=True)
    model.weights.clear()
    optimizer.build_multi_precision_sgd(model, 0.1, momentum=0.5, weight_decay=0.5)
    reference = torch.optim.SGD([param], 0.1, momentum=0.5, weight_decay=0.5, nesterov=True)
    for _ in range(3):
        param.grad = torch.ones(3, 2)
        reference.step()
    np.testing.assert_allclose(train(model, 3)[0], param.detach(), rtol=1e-3)


@pytest.mark.parametrize("decay", [optimizer.add_weight_decay, brew.add_weight_decay])
def test_weight_decay_after_the_update_warns_and_changes_nothing(decay):
    optimizer.build_sgd(model := summed(Initializer), 0.1)
    with pytest.warns(UserWarning, match='after the update of "p0"; add it before the optimizer'):
        decay(model, 0.1)
    optimizer.build_sgd(plain := summed(Initializer), 0.1)
    np.testing.assert_array_equal(train(model, 3), train(plain, 3))


@pytest.mark.parametrize(("policy", "steps"), [("step", 1), ("exp", 0)])
def test_a_policy_without_gamma_warns_and_stops_training(policy, steps):
    optimizer.build_sgd(model := summed(Initializer), 0.1, policy=policy, stepsize=2)
    with pytest.warns(UserWarning, match="gamma is not given"):
        np.testing.assert_allclose(train(model, 4), 1 - 0.1 * steps)


@pytest.mark.parametrize("listed", [["p1"], "p1", [core.BlobReference("p1")]])
def test_adagrad_updates_and_clips_only_the_listed_parameters(listed):
    model = summed(Initializer, Initializer)
    optimizer.build_adagrad(model, 0.5, listed, max_gradient_norm=6**0.5, epsilon=0.0)
    np.testing.assert_allclose(train(model), [X, 0.5 * X], rtol=1e-6)


def test_adagrad_refuses_to_list_what_is_no_parameter():
    with pytest.raises(ValueError, match='parameters lists "p00", which the model lacks; did you mean p0'):
        optimizer.build_adagrad(summed(Initializer), 0.1, parameters=["p00"])


@pytest.mark.parametrize("own_factor", [None, 0.5])
def test_a_parameters_own_optimizer_is_clipped_too(device, own_factor):
    model = summed(Initializer, Initializer)
    own = model.get_param_info("p1").optimizer = optimizer.SgdOptimizer(2.0)
    if own_factor:
        own.add_lr_multiplier(model.param_init_net.ConstantFill([], "own", shape=[1], value=own_factor))
    optimizer.build_sgd(model, 1.0, max_gradient_norm=12**0.5 / 4)
    np.testing.assert_allclose(train(model), [0.75 * X, (1 - 0.5 * (own_factor or 1)) * X], rtol=1e-6)


def test_a_changed_rate_reaches_the_later_updates(device):
    model, sgd = summed(Initializer, Initializer, Initializer), optimizer.SgdOptimizer(0.5)
    half, quarter = (model.param_init_net.ConstantFill([], f"by{n}", shape=[1], value=1 / n) for n in (2, 4))
    for name, scale, multiplier in (("p0", 1, half), ("p1", 1, quarter), ("p2", 0.5, quarter)):
        sgd.scale_learning_rate(scale)
        sgd.add_lr_multiplier(multiplier)
        sgd(model.net, model.param_init_net, model.get_param_info(name))
    assert (1 - train(model))[:, 0, 0].tolist() == [1 / 4, 1 / 8, 1 / 16]


def test_two_models_in_a_workspace_keep_their_own_limits():
    models = {limit: model_helper.ModelHelper() for limit in (1.0, 2.0)}
    for limit, model in models.items():
        param = model.create_param(f"p{limit:g}", [1], Initializer("ConstantFill"))
        model.AddGradientOperators([model.Scale(param, "y", scale=-10.0)])
        optimizer.build_sgd(model, 1.0, max_gradient_norm=limit)
        workspace.RunNetOnce(model.param_init_net)
    for model in models.values():
        workspace.RunNetOnce(model.net)
    np.testing.assert_allclose(workspace.FetchBlobs(["p1", "p2"]), [[1], [2]], rtol=1e-6)


def test_an_infinite_limit_clips_nothing():
    optimizer.build_sgd(model := summed(Initializer), 0.5, max_gradient_norm=float("inf"))
    assert np.all(train(model) == 0.5)


def test_injection_reaches_an_optimizer_in_a_name_scope():
    with core.NameScope("s"):
        optimizer.build_sgd(model := summed(Initializer), 1.0, allow_lr_injection=True)
    workspace.RunNetOnce(model.param_init_net)
    optimizer.set_lr_injection(0.25)
    workspace.RunNetOnce(model.net)
    assert optimizer.get_lr_injection() == 0.25
    assert np.all(workspace.FetchBlob("s/p0") == 0.75)


def test_iter_val_must_agree_with_the_counter():
    model = summed(Initializer, Initializer)
    optimizer.build_adagrad(model, 0.1, ["p0"], iter_val=5)
    with pytest.raises(ValueError, match=r"iter_val is 9, but the counter .* already starts at 5"):
        optimizer.build_adagrad(model, 0.1, ["p1"], iter_val=9)


def test_poly_never_climbs_the_gradient():
    with pytest.raises(OperatorError, match="past its max_iter of 8"):
        run_operator("LearningRate", [9 * COUNT], base_lr=1.0, policy="poly", max_iter=8, power=1.0)


def test_a_slip_in_a_sub_policy_is_refused():
    arguments = {"base_lr": 1.0, "policy": "composite", "sub_policy_num_iters": [3]}
    arguments |= {"sub_policy_0_policy": "constantThenLinearWarmup", "sub_policy_0_constant_warmup_num_iter": 0}
    np.testing.assert_allclose(run_operator("LearningRate", [COUNT], **arguments), 0.1, rtol=1e-5)
    with pytest.raises(OperatorError, match="no policy has an argument scale; did you mean lr_scale"):
        run_operator("LearningRate", [COUNT], sub_policy_0_scale=2.0, **arguments)


@pytest.mark.parametrize("builder", ["build_sgd", "build_multi_precision_sgd", "build_adagrad"])
def test_lars_warns_where_no_gradient_is_dense(builder):
    def embedding(with_layer):
        model = model_helper.ModelHelper()
        rows = model.net.Gather([model.create_param("table", [3, 2], Initializer("XavierFill")), "ids"], "rows")
        model.AddGradientOperators([model.net.SumElements(brew.fc(model, rows, "fc", 2, 1) if with_layer else rows)])
        return model

    with pytest.warns(UserWarning, match='lars applies only to dense gradients, but those of "table"'):
        getattr(optimizer, builder)(embedding(False), 0.1, lars=0.5)
    getattr(optimizer, builder)(model := embedding(True), 0.1, lars=0.5)
    assert [op.input[0] for op in model.net.Proto().op if op.type == "Lars"] == ["fc_w", "fc_b"]


@pytest.mark.parametrize("rows", [[0] * 9, [2, 0, 2, 1, 2], [[1, 1], [0, 1]]], ids=str)
def test_the_limit_on_the_norm_holds_when_sparse_rows_repeat(device, rows):
    model = model_helper.ModelHelper(name="embedding")
    table = model.create_param("table", [3, 2], Initializer("ConstantFill"))
    model.AddGradientOperators([model.net.Gather([table, "rows"], "embedded").SumElements()])
    optimizer.build_sgd(model, 1.0, max_gradient_norm=0.5)
    workspace.FeedBlob("rows", np.array(rows, np.int32))
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    assert np.linalg.norm(workspace.FetchBlob("table")) == pytest.approx(0.5)

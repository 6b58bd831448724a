"""A gradient has a term for every output that is used, and for every input that its blob reaches."""

import re
import tempfile

import numpy as np
import pytest
import torch

from c2dropout import core, workspace
from c2dropout.core import registry
from c2dropout.testing import GradientChecker, NetGradientChecker
from tests.operators.stride_cases import CASES


def reals(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(0.3, 1, shape)


def gradients_of(net, targets, **feeds):
    gradients = net.AddGradientOperators(targets)
    for name, value in feeds.items():
        workspace.FeedBlob(name, value)
    workspace.RunNetOnce(net)
    return {name: workspace.FetchBlob(gradients[name]) for name in feeds if name in gradients}


@pytest.mark.parametrize("used", [["p"], ["loss"], ["p", "loss"]], ids="+".join)
@pytest.mark.parametrize("weighting", ["none", "shares", "by_batch", "cancelling"])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("axis", [1, -1])
def test_softmax_with_loss_agrees_with_autograd(device, used, weighting, soft, axis):
    x = torch.tensor(4 * reals(2, 2, 3), requires_grad=True)
    rows = x.reshape(2, 6) if axis == 1 else x.reshape(4, 3)
    feeds = {"x": x.detach(), "labels": torch.tensor(reals(*rows.shape)) if soft else torch.arange(len(rows)) % 3}
    losses = torch.nn.functional.cross_entropy(rows, feeds["labels"], reduction="none")
    by_batch = weighting in ("by_batch", "cancelling")
    if weighting != "none":
        weights = reals(len(rows)) if weighting != "cancelling" else np.resize([1.0, -1.0], len(rows))
        feeds["weights"] = weights = torch.tensor(weights)
        losses = losses * weights / (1 if by_batch else weights.mean())
    expected = {"p": rows.softmax(1), "loss": 0.5 * losses.mean()}
    sum(expected[name].square().sum() for name in used).backward()

    net = core.Net("penalised")
    options = {"label_prob": soft, "average_by_batch_size": by_batch, "only_loss": True}
    net.SoftmaxWithLoss(list(feeds), ["p", "loss"], scale=0.5, axis=axis, **options)
    found = gradients_of(net, [net.Sqr(name) for name in used], **feeds)
    assert list(found) == ["x"]
    np.testing.assert_allclose(found["x"], x.grad, atol=1e-12)


@pytest.fixture(scope="module")
def samples():
    """Operators with the inputs that they got in the recorded cases, by type."""
    found, original = {}, core.Operator.run

    def run(op):
        values = [blob.value for blob in op.input_blobs]
        is_plain = all(isinstance(value, torch.Tensor) and value.numel() for value in values)
        if is_plain and op.clock is None and not op.definition.is_gradient_op:
            key = op.definition.SerializeToString()
            sample = type(op.definition).FromString(key), [value.numpy().copy() for value in values]
            found.setdefault(op.definition.type, {}).setdefault(key, sample)
        original(op)

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setattr(core.Operator, "run", run)
        patch.chdir(folder)
        for program in CASES.values():
            workspace.ResetWorkspace(".")
            program()
    return found


ELSEWHERE = {
    *("RecurrentNetwork", "Python", "ZeroGradient", "CopyCPUToGPU", "CopyGPUToCPU"),  # These need more than inputs.
    *("RoIAlign", "ResizeNearest"),  # Boxes and scales say where to look, and are constants.
    "NegateGradient",  # It is wrong on purpose.
    *("FloatToHalf", "HalfToFloat", "Cast"),  # Their types have no small steps.
    *("Dropout", "DropoutGrad", "AlphaDropout", "AlphaDropoutGrad", "FusedDropout"),  # Their own tests know the masks.
}
DIFFERENTIABLE = [
    kind
    for kind in registry.operator_types()
    if registry.entry(kind).gradient not in (None, registry.pass_nothing_back) and kind not in ELSEWHERE
]
REFUSALS = "ha(s|ve) no gradient|needs a second output|which the operator overwrites"


@pytest.mark.parametrize("kind", DIFFERENTIABLE)
def test_no_rule_leaves_out_a_term(samples, kind):
    """Every real input depends on one blob with a gradient, and each real output is the loss in turn."""
    checked = 0
    for op, inputs in samples[kind].values():
        if any(each.name == "no_gradient_to_input" for each in op.arg):
            continue
        net, feeds = core.Net("whole"), {"shift": np.array([0.1])}
        for position, (name, value) in enumerate(dict(zip(op.input, inputs, strict=True)).items()):
            if value.dtype.kind == "f":
                feeds[f"{name}_base"] = reals(*value.shape, seed=position)
                feeds[f"{name}_slope"] = reals(*value.shape, seed=position + 9)
                net.Add([f"{name}_base", net.Mul([f"{name}_slope", "shift"])], name)
            else:
                feeds[name] = value
        net.Proto().op.append(op)
        for name, value in feeds.items():
            workspace.FeedBlob(name, value)
        workspace.RunNetOnce(net)
        for output in (name for name in op.output if workspace.fetch_tensor(name).is_floating_point()):
            whole = net.Clone("whole")
            try:
                NetGradientChecker.Check(whole, [whole.Sqr(output, "square")], feeds, "shift", 1e-6, 1e-5, False)
                checked += 1
            except core.OperatorError as error:
                assert re.search(REFUSALS, str(error))
    assert checked


CONSTANTS = {
    "soft labels": ("SoftmaxWithLoss", [(2, 3), (2, 3)], {"label_prob": 1}),
    "soft labels and weights": ("SoftmaxWithLoss", [(2, 3), (2, 3), (2,)], {"label_prob": 1, "scale": 2.0}),
    "weights by batch": ("SoftmaxWithLoss", [(2, 3), (2, 3), (2,)], {"label_prob": 1, "average_by_batch_size": 1}),
    **{
        f"targets {form}": ("SigmoidCrossEntropyWithLogits", [(2, 3), (2, 3)], {form: 1} if form else {})
        for form in ("", "log_D_trick", "unjoined_lr_loss")
    },
    "gate": ("WeightedSum", [(2, 3), (1,)], {}),
    "affine": ("AffineChannel", [(2, 3, 2), (3,), (3,)], {}),
    "statistics": ("SpatialBN", [(2, 3, 2), (3,), (3,), (3,), (3,)], {"is_test": 1}),
}


def with_constants(name, **more):
    kind, shapes, arguments = CONSTANTS[name]
    net, feeds = core.Net("constants"), {f"in{i}": reals(*shape, seed=i) for i, shape in enumerate(shapes)}
    getattr(net, kind)(list(feeds), ["p", "y"] if kind == "SoftmaxWithLoss" else "y", **arguments, **more)
    return net, feeds


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_constant_that_has_a_gradient_anyway_gets_all_of_it(device, name):
    for blob in with_constants(name)[1]:
        net, feeds = with_constants(name)
        NetGradientChecker.Check(net, [net.Sqr("y"), net.Sqr(blob)], feeds, blob, 1e-6, 1e-6)


@pytest.mark.parametrize(("name", "switch"), [("gate", "grad_on_w"), ("affine", "is_learnable")])
def test_a_switch_that_is_given_as_off_stops_the_gradient(name, switch):
    net, feeds = with_constants(name, **{switch: 0})
    assert (gradients_of(net, ["y", net.Copy("in1")], **feeds)["in1"] == 1).all()


def test_labels_and_weights_that_come_from_data_add_no_operator():
    net = core.Net("usual")
    data = net.StopGradient("data", "data")
    labels = net.Softmax(net.FC([data, "teacher_w", "teacher_b"]))
    inputs = [net.FC([data, "w", "b"]), labels, net.FlattenToVec(net.Cast("lengths"))]
    net.SoftmaxWithLoss(inputs, ["p", "loss"], label_prob=1)
    net.AddGradientOperators(["loss"])
    added = [(op.type, len(op.output)) for op in net.Proto().op if op.is_gradient_op]
    assert added == [("SoftmaxWithLossGradient", 1), ("FCGradient", 3)]


def test_a_teacher_on_the_same_input_completes_its_gradient_and_stays_untrained(device):
    net = core.Net("distilled")
    labels = net.Softmax(net.MatMul(["x", "teacher"]))
    net.SoftmaxWithLoss([net.MatMul(["x", "w"]), labels, net.Cast("counts", to="double")], ["p", "loss"], label_prob=1)
    feeds = {"x": reals(2, 3), "w": reals(3, 4), "teacher": 5 * reals(3, 4, seed=1), "counts": np.array([1, 2])}
    NetGradientChecker.Check(net, ["loss"], feeds, "x", 1e-6, 1e-7)
    assert list(gradients_of(net, ["loss"], **feeds)) == ["x", "w"]


def test_a_blob_does_not_tie_with_itself():
    op = core.CreateOperator("Max", ["a", "b", "a"], "y")
    a, b = reals(6), reals(6, seed=1)
    assert GradientChecker(1e-6, 1e-6).CheckSimple(op, [a, b, a], 0, [0])[0]


def test_rounding_to_integers_passes_nothing_back():
    net = core.Net("rounded")
    whole = net.Cast(net.Cast("x", to="int32", from_type="double"), to="double", from_type="int32")
    assert (gradients_of(net, [net.Add(["x", whole])], x=9 * reals(3))["x"] == 1).all()


def test_powers_of_zero_agree_with_autograd(device):
    x, exponents = (torch.tensor(each, requires_grad=True) for each in ([[0.0] * 3, [2.0] * 3], [0.0, 1.0, 2.5]))
    x.pow(exponents).sum().backward()
    net = core.Net("powers")
    found = gradients_of(net, [net.Pow(["x", "exponents"], broadcast=1)], x=x, exponents=exponents)
    np.testing.assert_allclose(found["x"], x.grad, rtol=1e-6)
    np.testing.assert_allclose(found["exponents"], exponents.grad, rtol=1e-6)


def test_the_gradient_of_a_tiny_norm():
    net = core.Net("tiny")
    np.testing.assert_allclose(gradients_of(net, [net.ReduceL2("x")], x=np.array([3e-14, -4e-14]))["x"], [0.6, -0.8])


def test_a_computed_bias_may_be_a_column():
    net = core.Net("column")
    feeds = {"x": reals(2, 2), "w": reals(3, 2), "b": reals(3, 1), "gain": reals(3, 1, seed=1)}
    NetGradientChecker.Check(net, [net.FC(["x", "w", net.Mul(["b", "gain"])]).Sqr()], feeds, "b", 1e-6, 1e-6)


@pytest.mark.parametrize("shapes", [[(2,), (2, 2)], [(2, 2), (2,)]], ids=str)
def test_a_product_with_a_vector_refuses_its_gradient(shapes):
    net = core.Net("vector")
    with pytest.raises(core.OperatorError, match="a product with a vector has no gradient; use ExpandDims"):
        gradients_of(net, [net.BatchMatMul(["a", "b"])], a=reals(*shapes[0]), b=reals(*shapes[1]))

"""What `to_torch` returns is an ordinary torch module that computes what the net does."""

import copy
import io

import numpy as np
import pytest
import torch

from c2dropout import brew, core, model_helper, optimizer, to_torch, workspace
from tests.conversion.nets import IMAGES, assert_close, convnet, run_net


@pytest.mark.parametrize(("order", "shape"), [("NCHW", (1, 8, 8)), ("NHWC", (8, 8, 1))])
def test_it_agrees_with_the_net_at_any_batch_size(device, order, shape):
    model = convnet(order=order)
    module = to_torch(model.net, inputs={"data": torch.ones(1, *shape, device=device)})
    assert not module.training and {each.device.type for each in module.parameters()} == {device}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for batch in (1, 2, 10):
            x = torch.randn(batch, *shape, device=device)
            assert_close([module(x)], run_net(model.net, ["prob"], data=x))


def test_weights_have_their_blobs_names_and_are_copies():
    module = to_torch(convnet().net, inputs=IMAGES)
    assert [name for name, _ in module.named_parameters()] == [
        *("conv_w", "conv_b", "res_bn_s", "res_bn_b", "head/fc_w", "head/fc_b")
    ]
    assert list(module.state_dict())[6:] == ["res_bn_rm", "res_bn_riv"]
    before = workspace.FetchBlob("conv_w")
    module.load_state_dict({name: torch.zeros_like(value) for name, value in module.state_dict().items()})
    assert before.any() and np.array_equal(workspace.FetchBlob("conv_w"), before)


@pytest.mark.parametrize("form", [lambda net: net, core.Net.Proto, lambda net: net.Proto().SerializeToString()])
def test_an_init_net_makes_the_weights_and_leaves_the_workspace_alone(form):
    init, net = core.Net("init"), core.Net("predict")
    init.CreateDB([], "reader", db="missing", db_type="minidb")
    init.GivenTensorFill([], "w", shape=[1, 2], values=[2.0, 3.0])
    init.ConstantFill([], "b", shape=[1], value=1.0)
    init.ConstantFill([], "x", shape=[1])
    net.AddExternalOutputs(*[net.FC(["x", "w", "b"], "y"), net.Relu("x", "z")])
    y, z = to_torch(form(net), form(init), inputs={"x": [1, 2]})(x=torch.tensor([[1.0, -1.0], [1.0, 1.0]]))
    assert (y.tolist(), z.tolist(), workspace.Blobs()) == ([[0], [6]], [[1, 0], [1, 1]], [])
    with pytest.raises(ValueError, match='"x" is not among the inputs'):
        to_torch(form(net), form(init), inputs={})


def test_a_training_net_gives_its_own_gradients_and_statistics():
    model = convnet(is_test=False)
    next(each for op in model.Proto().op for each in op.arg if each.name == "ratio").f = 0
    loss = model.AveragedLoss(model.LabelCrossEntropy(["prob", "label"], "entropy"), "loss")
    gradients = model.AddGradientOperators([loss])
    x, label = torch.randn(5, 1, 8, 8), torch.tensor([1, 2, 3, 9, 0], dtype=torch.int32)
    module = to_torch(model.net, inputs={**IMAGES, "label": label[:1]}).train()
    module(x, label).backward()
    names = [*(gradients[each] for each in model.params), "res.bn_rm", "res.bn_riv"]
    found = [*(each.grad for each in module.parameters()), module.res_bn_rm, module.res_bn_riv]
    assert_close(found, run_net(model.net, names, data=x, label=label))


@pytest.mark.parametrize("is_test", [False, True])
def test_dropout_and_batch_norm_follow_the_mode(is_test):
    module, x = to_torch(convnet(is_test).net, inputs=IMAGES, outputs="dropped"), torch.randn(200, 1, 8, 8)
    mean = module.res_bn_rm.clone()
    assert module(x).all() and torch.equal(module.res_bn_rm, mean)
    assert 0.2 < (module.train()(x) == 0).float().mean() < 0.3 and not torch.equal(module.res_bn_rm, mean)
    assert [each.p for each in module.modules() if isinstance(each, torch.nn.Dropout)] == [0.25]


def test_each_form_of_dropout():
    net, x = core.Net("forms"), torch.ones(40, 50)
    workspace.FeedBlob("ratio", np.float32(0.75))
    net.Dropout(["x", "ratio", "mode"], ["from_blobs", "mask"])
    net.Dropout("x", ["columns", "mask"], axes=[0], is_test=0)
    net.Dropout("x", ["always", "mask"], always=1)
    net.FusedDropout(["x", "x", "x"], "fused", has_bias=1, has_residual=1, activation="relu", is_test=1)
    net.AlphaDropout("x", "alpha", is_test=1)
    module = to_torch(net, inputs={"x": x}, outputs=["from_blobs", "columns", "always", "fused", "alpha"])
    assert [each.unique().tolist() for each in module(x)] == [[1], [1], [0, 2], [3], [1]]
    *found, alpha = module.train()(x)
    assert [each.unique().tolist() for each in found] == [[0, 4], [0, 2], [0, 2], [1, 5]]
    assert (found[1] == found[1][0]).all() and alpha.min() < 0


def test_two_forward_passes_before_one_backward():
    module, (a, b) = to_torch(convnet().net, inputs=IMAGES), torch.randn(2, 3, 1, 8, 8)
    weights = list(module.parameters())
    together = torch.autograd.grad(module(a)[:, 0].sum() + module(b)[:, 1].sum(), weights)
    apart = [torch.autograd.grad(module(x)[:, column].sum(), weights) for column, x in enumerate((a, b))]
    assert_close(together, [first + second for first, second in zip(*apart, strict=True)])


def test_what_gets_no_gradient_in_the_net_gets_none_in_the_module():
    net = core.Net("frozen")
    for name in ("scale", "bias", "early", "late"):
        workspace.FeedBlob(name, np.ones(2, np.float32))
    net.Relu(net.Mul([net.AffineChannel([net.StopGradient(net.Mul(["x", "early"])), "scale", "bias"]), "late"]))
    module = to_torch(net, inputs={"x": (1, 2)})
    module(torch.tensor([[-1.0, 2.0]])).sum().backward()
    assert list(dict(module.named_parameters())) == ["early", "late"]
    assert module.early.grad is None and module.late.grad.tolist() == [0, 3]


def test_copies_types_and_layouts():
    module, x = to_torch(convnet().net, inputs=IMAGES), torch.randn(3, 1, 8, 8)
    torch.save(module, file := io.BytesIO())
    for other in (copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert list(other.state_dict()) == list(module.state_dict()) and other.conv_w is not module.conv_w
        assert torch.equal(other(x), module(x))
        assert_close(other.double()(x.double()), module(x).double())
        assert other.to("meta")(x.double().to("meta")).shape == (3, 10)
    assert_close(module(x.mT.contiguous().mT), module(x))
    assert_close(copy.deepcopy(module).to(memory_format=torch.channels_last)(x), module(x))


def test_sizes_that_the_net_computes_stay_free():
    net = core.Net("sizes")
    rows = net.Slice(net.Shape("x"), starts=[0], ends=[1])
    shape, _ = net.Concat([rows, net.GivenTensorInt64Fill([], shape=[2], values=[3, -1])], 2, axis=0)
    y, old = net.Reshape(["x", shape], 2)
    net.Add([net.Reshape([net.Transpose(y, axes=[0, 2, 1]), old], 2)[0], net.ConstantFill("x", value=2.0)], "z")
    module = to_torch(net, inputs={"x": (6, 6)}).double()
    for x in (torch.randn(1, 6), torch.randn(4, 9)):
        assert_close([module(x.double()).float()], run_net(net, ["z"], x=x))


def _integers(net, *values):
    return net.GivenTensorInt64Fill([], shape=[len(values)], values=list(values))


def _tiled_if_long(net):
    is_long = net.GT([net.Shape("x", axes=[2]), _integers(net, 3)])
    tiles = net.Add([net.Cast(is_long, to=core.DataType.INT64), _integers(net, 1)])
    return net.Tile([net.ConstantFill([], shape=[1]), tiles], axis=0)


@pytest.mark.parametrize(
    "build",
    [
        _tiled_if_long,
        lambda net: net.MaxPool("x", kernels=[3], strides=[2], legacy_pad=2),
        lambda net: net.AveragePool("x", kernels=[2], strides=[2], legacy_pad=3),
    ],
)
def test_an_axis_is_fixed_if_the_net_takes_another_way_for_some_of_its_sizes(build):
    output, x = build(net := core.Net("ways")), torch.randn(2, 4, 8)
    with pytest.warns(UserWarning, match="keeps the size") as caught:
        module = to_torch(net, inputs={"x": x})
    assert any('axis 2 of "x"' in str(each.message) for each in caught)
    assert_close([module(x)], run_net(net, [output], x=x))


def test_a_carried_state_must_be_an_input_and_fed_integers_get_a_warning():
    workspace.FeedBlob("state", np.ones(2, np.float32))
    workspace.FeedBlob("ids", np.zeros(2, np.int32))
    net = core.Net("stateful")
    net.Copy(net.Add(["x", net.Gather(["state", "ids"])], "y"), "state")
    with pytest.raises(ValueError, match='"state" is changed'):
        to_torch(net, inputs={"x": (2,)}, outputs="y")
    with pytest.warns(UserWarning, match='"ids" keeps'):
        module = to_torch(net, inputs={"x": (2,), "state": (2,)}, outputs=["y", "state"])
    y, state = module(torch.ones(2), torch.full((2,), 3.0))
    assert y.tolist() == state.tolist() == [4, 4]


def test_an_index_out_of_range_or_of_the_wrong_type_raises():
    (net := core.Net("lookup")).Gather(["table", "ids"])
    module, table = to_torch(net, inputs={"table": (3,), "ids": torch.tensor([0])}), torch.arange(4.0)
    assert module(table, torch.tensor([-1, 0, 2], dtype=torch.int32)).tolist() == [3, 0, 2]
    for index in (4, -5):
        with pytest.raises((IndexError, RuntimeError), match=r"out of|out_of"):
            module(table, torch.tensor([index]))
    with pytest.raises(TypeError, match='"ids" must have a type like'):
        module(table, torch.tensor([0.5]))


def test_statistics_that_are_parameters_too_are_not_updated():
    for name in ("scale", "bias", "mean", "variance"):
        workspace.FeedBlob(name, np.full(2, 0.5, np.float32))
    net, x = core.Net("copied"), torch.randn(3, 2, 2, 2)
    net.SpatialBN(["x", "scale", "bias", net.Copy("mean"), net.Copy("variance")], "y", is_test=1)
    assert_close([to_torch(net, inputs={"x": x}).train()(x)], run_net(net, ["y"], x=x))


def test_an_input_replaces_what_the_net_reads_from_its_data_set():
    model = model_helper.ModelHelper(name="tutorial")
    raw, _ = brew.db_input(model, ["raw", "label"], batch_size=4, db="missing", db_type="minidb")
    data = model.Cast(raw, "data", to=core.DataType.FLOAT)
    y = brew.fc(model, model.StopGradient(model.Scale(data, data, scale=0.5), data), "y", 2, 3)
    model.Print(y, [])
    model.AddGradientOperators([y.AveragedLoss()])
    optimizer.build_sgd(model, 0.1)
    module, x = to_torch(model.net, model.param_init_net, inputs={data: (4, 2)}, outputs=y), torch.randn(5, 2)
    assert_close(module(x), 0.5 * x @ module.y_w.T)


def test_any_name_will_do():
    names = [
        "class",
        "self",
        "torch",
        "x_1",
        "s0",
        "a'\"\n/é",
        "1",
        "a b",
        "a.b",
        "a_b",
        "training",
        "forward",
        "float",
    ]
    net = core.Net("names")
    net.Sum(names, "sum")
    for name in names:
        workspace.FeedBlob(name, np.ones(2, np.float32))
    assert len(dict((module := to_torch(net, inputs={})).named_parameters())) == module()[0] == len(names)
    assert to_torch(net, inputs=dict.fromkeys(names, (2,)))(*torch.ones(len(names), 3))[0] == len(names)


def test_everything_that_cannot_be_converted_is_listed_at_once():
    net = core.Net("hard")
    python = net.Python(lambda inputs, outputs: None)("x")
    _, mask = net.Dropout("x", ["y", "mask"], is_test=0)
    net.Alias("x", "tied")
    net.Relu("tied", "tied")
    net.Sum([net.Conv([python, "w"], kernel=0), net.Unique("ids"), net.Cast(mask), "x", net.Relu("typo")], "total")
    net.Proto().op[-2].type = "NoSuchOperator"
    with pytest.raises(ValueError, match="the net cannot be converted") as raised:
        to_torch(net, inputs={"x": (2, 2), "ids": torch.tensor([1, 1])})
    causes = ["Python function", "kernel must be", "needs the values", "is a mask", "Alias", '"w" is not', "NoSuchOp"]
    assert [cause for cause in causes if cause not in str(raised.value)] == []


def test_an_init_nets_problem_is_listed_with_the_nets():
    init, net = core.Net("init"), core.Net("predict")
    net.Mul(["x", init.ConstantFill([], "w", shape=[2])])
    init.Proto().op[0].type, net.Proto().op[0].type = "Int8Fill", "Int8Mul"
    with pytest.raises(ValueError, match=r"(?s)cannot be converted.*Int8Fill.*Int8Mul"):
        to_torch(net, init, inputs={"x": (2,)})


def test_a_fills_bounds_are_taken_from_stored_blobs_and_never_guessed():
    net = core.Net("noise")
    net.UniformFill(["x", "min", "max"])
    workspace.FeedBlob("min", np.float32(5))
    workspace.FeedBlob("max", np.float32(7))
    y = to_torch(net, inputs={"x": (2, 9)})(torch.zeros(30, 9))
    assert 5 <= y.min() < 5.2 and 6.8 < y.max() <= 7
    with pytest.raises(ValueError, match="needs the values"):
        to_torch(net, inputs={"x": (2, 9), "max": ()})


def test_an_input_or_a_weight_may_be_an_output():
    module, x = to_torch(convnet().net, inputs=IMAGES, outputs=["data", "conv_b"]), torch.randn(2, 1, 8, 8)
    assert_close(module(x), (x, torch.from_numpy(workspace.FetchBlob("conv_b"))))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (dict(inputs=["data"]), TypeError, "inputs must map"),
        (dict(inputs={"data": "big"}), TypeError, "example tensor or a shape"),
        (dict(inputs={"data": (-1, 1, 8, 8)}), TypeError, "example tensor or a shape"),
        (dict(inputs={"date": (1, 1, 8, 8)}), ValueError, 'no blob "date".*did you mean data'),
        (dict(inputs={"data": (1, 3, 8, 8)}), ValueError, "Conv.*3 channels"),
        (dict(inputs=IMAGES, outputs=["probs"]), ValueError, 'no blob "probs"'),
        (dict(inputs=IMAGES, outputs=[]), ValueError, "at least one"),
        (dict(inputs=IMAGES, init_net="init_net.pb"), TypeError, "read the file"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        to_torch(convnet().net, **arguments)


def test_inputs_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match=r'"data" must have shape \[any, 1, 8, 8\], got \[2, 1, 9, 9\]'):
        to_torch(convnet().net, inputs=IMAGES)(torch.ones(2, 1, 9, 9))
    net = core.Net("pair")
    net.Sum(["a", "b"])
    with pytest.raises(ValueError, match=r"must have [ab].shape\[0\] == [ab].shape\[0\]"):
        to_torch(net, inputs={"a": (1, 3), "b": (1, 3)})(torch.ones(1, 3), torch.ones(2, 3))


def test_a_users_operator_converts_and_says_if_it_fixes_a_size(scratch_registry):
    @core.register_operator("Gram", inputs=1, outputs=1, arguments=["count"])
    def gram(op):
        rows = len if op.args.bool("count", False) else lambda x: x.shape[0]
        return lambda x: torch.matmul(x, x.T, out=op.outputs[0].empty([rows(x)] * 2, x.dtype)).square_()

    free, fixed, x = core.Net("free"), core.Net("fixed"), torch.randn(4, 3)
    free.Gram("x")
    fixed.Gram("x", count=1)
    assert_close(to_torch(free, inputs={"x": (2, 3)})(x), (x @ x.T) ** 2)
    with pytest.warns(UserWarning, match='axis 0 of "x" keeps the size 4, because Gram'):
        assert_close(to_torch(fixed, inputs={"x": x})(x), (x @ x.T) ** 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:TensorFloat32")
@pytest.mark.parametrize("dynamic", [None, True])
def test_it_compiles_whole_and_trains(device, dynamic):
    module = to_torch(convnet().net, inputs=IMAGES).to(device)
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(module, fullgraph=True, dynamic=dynamic, backend=backend)
    for x in (torch.randn(2, 1, 8, 8, device=device), torch.randn(5, 1, 8, 8, device=device)):
        torch.testing.assert_close(compiled(x), module(x), rtol=1e-2, atol=1e-3)
    compiled.train()(x)[:, 0].sum().backward()
    assert module.conv_w.grad.any()

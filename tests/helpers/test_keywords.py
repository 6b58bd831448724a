"""No argument of an operator, a helper or a cell is ignored when it would change the result."""

import numpy as np
import pytest

from c2dropout import brew, core, model_helper, rnn_cell, workspace
from c2dropout.compat.cnn import CNNModelHelper
from c2dropout.core import Arguments, registry
from c2dropout.core.arguments import MakeArgument
from c2dropout.core.errors import OperatorError
from c2dropout.initializers import PseudoFP16Initializer
from c2dropout.proto import caffe2_pb2
from tests.support import run_operator

X = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)
DROPOUTS = ["dropout", "feature_dropout", "drop_path", "alpha_dropout", "feature_alpha_dropout", "fused_dropout"]
FROM_EVERY_SCOPE = {"order": "NCHW", "use_cudnn": 1, "cudnn_exhaustive_search": 0}


def misspellings(kind, *names):
    return registry.entry(kind).schema.misspellings(Arguments(MakeArgument(name, 7) for name in names))


def arguments_of(op):
    return {each.name for each in op.arg}


def run(model, **blobs):
    for name, value in blobs.items():
        workspace.FeedBlob(name, value)
    workspace.RunNetOnce(model.GetCompleteNet())


# Operators


@pytest.mark.parametrize(
    "slip",
    [
        lambda name: name[:-2] + name[-1] + name[-2],
        lambda name: name[0] + name[2:] if len(name) > 3 else name,
        lambda name: name + name[-1],
        lambda name: name.replace("_", ""),
        str.upper,
    ],
    ids=["swapped", "omitted", "doubled", "joined", "capitals"],
)
def test_a_slip_in_any_argument_of_any_operator_is_found(slip):
    slips = [
        (kind, slip(name))
        for kind in registry.operator_types()
        for known in [registry.entry(kind).schema.arguments]
        for name in known
        if len(name) > 2 and slip(name) not in known
    ]
    assert len(slips) > 200
    assert [each for each in slips if not misspellings(*each)] == []


@pytest.mark.parametrize(
    ("kind", "arguments", "meant"),
    [
        ("ReduceSum", {"axis": 1}, "axes"),
        ("ReduceSum", {"axes": [1], "keepdim": 0}, "keepdims"),
        ("ReduceFrontSum", {"num_reduced_dim": 2}, "num_reduce_dim"),
        ("Softmax", {"dim": 3}, "axis"),
        ("MaxPool", {"kernel": 2, "padding": 1}, "pad"),
        ("LayerNorm", {"eps": 0.1}, "epsilon"),
        ("ConstantFill", {"values": 1.0}, "value"),
        ("Scale", {"scael": 2.0, **FROM_EVERY_SCOPE}, "scale"),
    ],
)
def test_a_near_miss_is_refused(kind, arguments, meant):
    with pytest.raises(OperatorError, match=f"{kind}: there is no argument .*; did you mean {meant}\\?"):
        run_operator(kind, [X], 3 if kind == "LayerNorm" else 1, **arguments)


def test_a_near_miss_of_a_required_argument_is_named():
    with pytest.raises(OperatorError, match="base_lr is required, got base_rl instead"):
        run_operator("LearningRate", [np.int64([1])], base_rl=0.1, policy="fixed")


@pytest.mark.parametrize(
    ("kind", "needed", "harmless"),
    [
        ("ConstantFill", {}, {"values": 0.0}),
        ("ReduceFrontSum", {}, {"num_reduce_dims": 1}),
        ("ReduceSum", {"axes": [1]}, {"keepdim": True}),
        ("Elu", {}, {"alhpa": 1}),
        ("LeakyRelu", {}, {"alhpa": 0.01}),
        ("Scale", {"scale": 2.0}, {"scael": 3.0}),
        ("MaxPool", {"kernel": 2}, {"kernel_size": 2}),
        ("AveragePool", {"global_pooling": True}, {"kernel": 7}),
        ("Transpose", {}, {"axis": 2, **FROM_EVERY_SCOPE}),
        ("Softmax", {}, {"axes": [0], "axis_w": 2, **FROM_EVERY_SCOPE}),
    ],
)
def test_a_harmless_stray_changes_nothing(kind, needed, harmless):
    expected = run_operator(kind, [X - 9], **needed)
    assert np.array_equal(run_operator(kind, [X - 9], **needed, **harmless), expected)


# What Caffe2's modules, examples and tests give to operators that have no use for it here.
FROM_CAFFE2 = {
    "Add": "allow_broadcast_fastpath use_grad_hack",
    "Conv": "algorithm cudnn_state deterministic enable_tensor_core shared_buffer training_mode init_bias",
    "CreateBlobsQueue": "enforce_unique_name field_names",
    "FC": "enable_tensor_core freeze_bias",
    "GaussianFill": "run_once",
    "MaxPool": "group float16_compute",
    "PRelu": "alpha",
    "RecurrentNetwork": "rnn_executor_debug rnn_executor.num_threads rnn_executor.max_cuda_streams",
    "Scale": "value",
    "SoftmaxWithLoss": "only_loss",
    "TensorProtosDBInput": "db db_type",
    "XavierFill": "std",
}


@pytest.mark.parametrize("kind", FROM_CAFFE2)
def test_what_caffe2_emits_is_no_misspelling(kind):
    assert misspellings(kind, *FROM_CAFFE2[kind].split()) == {}


def test_an_argument_that_an_engine_reads_need_not_be_declared(scratch_registry):
    @core.register_operator("Shift", inputs=1, outputs=1, arguments=["offset"])
    def shift(op):
        amount = op.args.float("offsets", 0.0)
        return lambda x: op.outputs[0].copy(x + amount)

    assert np.array_equal(run_operator("Shift", [X], offsets=2.0)[0], X + 2)


@pytest.mark.parametrize("preferred", [False, True])
@pytest.mark.parametrize("name", ["mt19937", "MT19973"])
def test_a_slip_in_the_engine_that_has_caffe2s_masks_is_refused(scratch_registry, name, preferred):
    core.SetGlobalEnginePref({caffe2_pb2.CPU: [name] * preferred})
    with pytest.raises(OperatorError, match="did you mean MT19937"):
        run_operator("Dropout", [X], 2, is_test=0, engine=None if preferred else name)


def test_a_slip_in_cudnn_is_refused_only_where_cudnn_would_draw():
    with pytest.warns(UserWarning, match="engine cudnn is unknown"):
        run_operator("Dropout", [X], 2, is_test=0, engine="cudnn")
    with pytest.raises(ValueError, match="did you mean CUDNN"):
        next(
            registry.engines_to_try(core.CreateOperator("Dropout", "x", "y", engine="cudnn"), core.DeviceOption(1), "")
        )


# Helpers


@pytest.mark.parametrize("keyword", ["p", "keep_prob", "raito", "axis", "inplace", "training"])
@pytest.mark.parametrize("helper", DROPOUTS)
def test_a_dropout_helper_refuses_the_callers_unknown_keyword(helper, keyword):
    model = model_helper.ModelHelper(arg_scope={keyword: 1})
    with pytest.raises(TypeError, match=f"brew.{helper} has no argument {keyword}; "):
        getattr(brew, helper)(model, "x", "y", is_test=False, **{keyword: 1})
    assert not model.Proto().op


@pytest.mark.parametrize("helper", DROPOUTS)
def test_a_dropout_helper_discards_a_scopes_unknown_keywords(helper):
    model = model_helper.ModelHelper(arg_scope={"axis": 2, "ratio": 0.0})
    with brew.arg_scope([getattr(brew, helper), brew.fc], p=0.9, weight_init=("XavierFill", {})):
        getattr(brew, helper)(model, "x", "y", is_test=False, name="named", random_seed=3)
    (op,) = model.Proto().op
    assert arguments_of(op).isdisjoint({"axis", "p", "weight_init"})
    assert (op.name, op.device_option.random_seed) == ("named", 3)
    run(model, x=X)
    assert np.array_equal(workspace.FetchBlob("y"), X)


def test_a_registered_helper_may_pass_on_what_it_inherits(monkeypatch):
    monkeypatch.setattr(brew, "_helpers", dict(brew._helpers))

    @brew.Register
    def block(model, x, **kwargs):
        return brew.dropout(model, x, "y", is_test=True, **kwargs)

    model = model_helper.ModelHelper(arg_scope={"no_bias": True})
    brew.block(model, "x")
    assert "no_bias" not in arguments_of(model.Proto().op[0])
    with pytest.raises(TypeError, match="no argument no_bias"):
        brew.block(model, "x", no_bias=True)


def test_the_other_ways_to_add_dropout_refuse_unknown_keywords():
    cell = rnn_cell.LSTMCell(2, 2, 0.0, False)
    with pytest.raises(TypeError, match=r"no argument p; .*ratio"):
        CNNModelHelper().Dropout("x", "y", p=0.1, is_test=False)
    with pytest.raises(TypeError, match=r"no argument ratio; .*dropout_ratio"):
        rnn_cell.DropoutCell(cell, ratio=0.1, is_test=False)
    with pytest.raises(TypeError, match="is_test must be true or false"):
        rnn_cell.DropoutCell(cell, 0.1, is_test=core.BlobReference("mode"))


@pytest.mark.parametrize("ratio", [0.1, np.float32(0.1), core.BlobReference("ratio")])
def test_a_positional_ratio_is_refused(ratio):
    with pytest.raises(TypeError, match="pass the ratio as ratio="):
        brew.dropout(model_helper.ModelHelper(), "x", "y", ratio, is_test=False)


@pytest.mark.parametrize(
    ("helper", "sizes", "keywords", "meant"),
    [
        ("fc", [24, 2], {"freeze_bais": True}, "freeze_bias"),
        ("conv", [2, 2, 1], {"groups": 2}, "group"),
        ("conv", [2, 2, 1], {"init_bias": 1.0}, "bias_init"),
        ("conv", [2, 2, 1], {"ordre": "NHWC"}, "order"),
        ("conv", [2, 2, 1], {"padding": 1}, "pad"),
        ("spatial_bn", [2], {"is_test": True, "init_scal": 0.0}, "init_scale"),
        ("prelu", [], {"num_channel": 2}, "num_channels"),
        ("max_pool", [], {"kernel": 2, "oder": "NHWC"}, "order"),
        ("reduce_sum", [], {"axis": 1}, "axes"),
        ("softmax", [], {"axes": [2]}, "axis"),
    ],
)
@pytest.mark.parametrize("scoped", [False, True])
def test_a_slip_in_a_helpers_keyword_is_refused(helper, sizes, keywords, meant, scoped):
    def build_and_run():
        model = model_helper.ModelHelper()
        with brew.arg_scope([getattr(brew, helper)], **(keywords if scoped else {})):
            getattr(brew, helper)(model, "x", "y", *sizes, **({} if scoped else keywords))
        run(model, x=X)

    with pytest.raises((TypeError, OperatorError), match=f"did you mean {meant}\\?"):
        build_and_run()


def test_a_slip_in_top_k_is_refused():
    model = model_helper.ModelHelper()
    brew.accuracy(model, ["x", "label"], "y", topk=2)
    with pytest.raises(OperatorError, match="did you mean top_k"):
        run(model, x=X[0, 0], label=np.int32([0, 1, 2]))


def test_a_scope_may_hold_what_only_some_of_its_helpers_take():
    model = model_helper.ModelHelper(arg_scope={"axis": 3, "weight_init": ("ConstantFill", {"value": 1.0})})
    with brew.arg_scope([brew.conv, brew.spatial_bn], init_bias=1.0):
        hidden = brew.conv(model, "x", "conv", 2, 1, 1, groups=1, use_cudnn=False)
    brew.transpose(model, brew.relu(model, brew.fc(model, hidden, "fc", 4, 1), "relu"), "y")
    run(model, x=X)
    assert np.array_equal(workspace.FetchBlob("y"), X.sum((1, 3), keepdims=True).T)


@pytest.mark.parametrize("helper", ["conv", "group_conv", "conv_transpose"])
def test_every_convolution_takes_the_models_initializer(helper):
    model = model_helper.ModelHelper(arg_scope={"WeightInitializer": PseudoFP16Initializer})
    getattr(brew, helper)(model, "x", "y", 2, 2, 1)
    workspace.RunNetOnce(model.param_init_net)
    assert workspace.FetchBlob("y_w").dtype == np.float16


@pytest.mark.parametrize(("helper", "sizes"), [("fc", [24, 2]), ("conv", [2, 2, 1]), ("conv_transpose", [2, 2, 1])])
def test_float16_compute_reaches_the_operator(helper, sizes):
    model = model_helper.ModelHelper()
    for flag in (False, True):
        getattr(brew, helper)(model, "x", "y", *sizes, float16_compute=flag)
    assert ["float16_compute" in arguments_of(op) for op in model.Proto().op] == [False, True]


def test_the_models_scope_reaches_the_helpers_in_a_step():
    class Dropping(rnn_cell.RNNCell):
        def get_state_names_override(self):
            return ["hidden"]

        def apply_override(self, model, input_t, seq_lengths, states, timestep):
            return [brew.sum(model, [brew.dropout(model, input_t, "kept", is_test=False), *states], "new")]

    model = model_helper.ModelHelper(arg_scope={"ratio": 0.0})
    output, _ = Dropping("cell", forward_only=True).apply_over_sequence(model, "x", initial_states=["start"])
    run(model, x=X[0], start=np.zeros(4, np.float32))
    assert np.array_equal(workspace.FetchBlob(output), X[0].cumsum(0))

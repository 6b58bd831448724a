"""An answer depends on its own request alone: not on a mask, and not on an earlier request."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from c2dropout import brew, cli, core, data_parallel_model, model_helper, rnn_cell, workspace
from c2dropout.core import registry
from c2dropout.predictor import mobile_exporter, predictor_exporter
from tests.files.support import RECORDED, RESULTS
from tests.operators.dropout.test_modes import KINDS, X, add_loop, store_step_nets_as_text

REFUSED = dict(expected_exception=(ValueError, core.OperatorError), match="set is_test=1, or always=1")


def run_in_workspace(net):
    workspace.FeedBlob("x", X)
    workspace.RunNetOnce(net)
    return workspace.FetchBlob("y")


def by_predictor(net, params):
    net.AddExternalOutput("y")
    return workspace.Predictor(b"", net.Proto().SerializeToString()).run({"x": X})[0]


def by_export(net, params):
    init, predict = mobile_exporter.Export(workspace, net, params)
    workspace.ResetWorkspace()
    workspace.RunNetOnce(init)
    return run_in_workspace(predict)


def by_database(net, params):
    meta = predictor_exporter.PredictorExportMeta(net, params, ["x"], ["y"], {"x": [1], "y": [1]})
    predictor_exporter.save_to_db("minidb", "db", meta)
    workspace.ResetWorkspace()
    return run_in_workspace(predictor_exporter.prepare_prediction_net("db", "minidb"))


def by_extraction(net, params):
    return run_in_workspace(model_helper.ExtractPredictorNet(net, ["x"], ["y"])[0])


@pytest.fixture(params=[by_predictor, by_export, by_database, by_extraction])
def road(request):
    return request.param


@pytest.fixture(params=["top", "step", "text", "nested text"])
def answer(request, road):
    """What the dropout of X is changed by, at this depth and by this road."""

    def find(kind, blobs=(), outputs=("dropped", "mask"), **arguments):
        values = dict(zip(("ratio", "mode"), blobs, strict=False), start=np.zeros_like(X[:1]))
        for name, value in values.items():
            workspace.FeedBlob(name, np.float32(value))

        def change(net, x):
            getattr(net, kind)([x, *list(values)[:-1]], list(outputs), **arguments)
            return net.Sub(["dropped", x], "change")

        def inner_loop(step, row):
            return add_loop(step, change, row, "start", "inner_", forward_only=True)

        net, depth = core.Net("deployed"), request.param
        add = inner_loop if "nested" in depth else change
        net.Copy(change(net, "x") if depth == "top" else add_loop(net, add, forward_only=True), "y")
        if "text" in depth:
            store_step_nets_as_text(net.Proto())
        return road(net, list(values))

    return find


@pytest.mark.parametrize("kind", KINDS)
def test_a_dropout_that_would_drop_is_refused(answer, kind):
    for case in (
        dict(is_test=False),
        dict(is_test=False, always=False),
        dict(),
        dict(blobs=[0.5]),
        dict(blobs=[0.5], is_test=False),
        dict(blobs=[0.5, 0]),
        dict(blobs=[0.5, 0], is_test=True, ratio=0.0, inference_only=False),
    ):
        with pytest.raises(**REFUSED):
            answer(kind, **case)


@pytest.mark.parametrize("kind", KINDS)
def test_a_dropout_that_drops_nothing_is_accepted(answer, kind):
    for case in (
        dict(is_test=True),
        dict(outputs=["dropped"]),
        dict(is_test=False, ratio=0.0),
        dict(blobs=[0], is_test=False),
        dict(blobs=[0.5], is_test=True),
        dict(blobs=[0.5, 1], is_test=False),
    ):
        assert not answer(kind, **case).any()


@pytest.mark.parametrize("kind", KINDS)
def test_always_drops(answer, kind):
    for case in (dict(), dict(is_test=False), dict(is_test=True), dict(blobs=[0.5, 0]), dict(blobs=[0.5, 1])):
        assert answer(kind, always=True, **case).any()


@pytest.mark.parametrize("source", ["init net", "predict net", "request"])
def test_a_mode_is_checked_wherever_its_blob_comes_from(source):
    def predict(is_test):
        init, net = core.Net("init"), core.Net("predict")
        (net if source == "predict net" else init).Const([is_test or source == "request"], "mode")
        bias = init.ConstantFill([], "bias", shape=[40], value=0.0)
        net.FusedDropout(["x", bias, init.Const(0.5, "ratio"), "mode"], ["y", "mask"], has_bias=True)
        request = {"x": X, "mode": np.array(is_test)} if source == "request" else {"x": X}
        return workspace.Predictor(init, net).run(request)[0]

    assert np.array_equal(predict(True), X)
    with pytest.raises(**REFUSED):
        predict(False)


def test_a_training_net_may_be_exported_but_cannot_predict():
    model = model_helper.ModelHelper()
    cell = rnn_cell.DropoutCell(
        rnn_cell.LSTMCell(40, 4, 0.0, False, name="lstm"), None, is_test=0, state_dropout_ratio=0.5
    )
    model.AddGradientOperators([cell.apply_over_sequence(model, "x")[0]])
    workspace.FeedBlob("x", X)
    workspace.RunNetOnce(model.param_init_net)
    nets = mobile_exporter.Export(workspace, model.net, model.params)
    with pytest.raises(**REFUSED):
        workspace.Predictor(*nets)


def test_the_callers_net_can_still_train():
    workspace.FeedBlob("mode", np.array(False))
    brew.dropout(model := model_helper.ModelHelper(), "x", "y", is_test=core.BlobReference("mode"))
    workspace.Predictor(b"", model.net)
    mobile_exporter.Export(workspace, model.net, ["mode"])
    assert not run_in_workspace(model.net).all()


def test_extraction_from_a_data_parallel_model_refuses_too():
    def forward(model, scale):
        return [model.net.SumElements(model.net.Dropout("x", ["y", "mask"])[0], "loss")]

    model = model_helper.ModelHelper("replicated")
    data_parallel_model.Parallelize_CPU(model, lambda _: None, forward, lambda _: None, devices=[0, 1])
    with pytest.raises(**REFUSED):
        data_parallel_model.ExtractPredictorNet(model, ["x"], ["y"], None)


def test_extraction_refuses_a_batch_norm_that_trains_by_default():
    (net := core.Net("bn")).SpatialBN(["x", "scale", "bias", "mean", "var"], ["y", "mean", "var", "a", "b"])
    with pytest.raises(ValueError, match="is_test=1"):
        model_helper.ExtractPredictorNet(net, ["x"], ["y"])


@pytest.mark.parametrize(
    "cut", [lambda m: model_helper.ExtractPredictorNet(m.net, "x", "y")[0], lambda m: m.GetCompleteNet()]
)
def test_a_net_made_from_a_model_keeps_its_seed(cut):
    brew.dropout(model := model_helper.ModelHelper(), "x", "y", always=True)
    model.Proto().device_option.random_seed = 5
    assert np.array_equal(run_in_workspace(cut(model)), run_in_workspace(model.net))


@pytest.mark.parametrize(
    ("inputs", "arguments", "verdict"),
    [
        (["x"], {"is_test": False}, "It drops ['y'] as in training, so a Predictor refuses it"),
        (["x", "ratio", "mode"], {}, "A Predictor refuses it unless its blobs turn off the dropout of ['y']"),
        (["x"], {"is_test": True}, None),
        (["x"], {"always": True}, None),
    ],
)
def test_check_says_what_a_predictor_would_do(tmp_path, capsys, inputs, arguments, verdict):
    add_loop(net := core.Net("checked"), lambda step, row: step.Dropout([row, *inputs[1:]], ["y", "m"], **arguments)[0])
    store_step_nets_as_text(net.Proto())
    (path := tmp_path / "net.pb").write_bytes(net.Proto().SerializeToString())
    assert cli.main(["check", str(path)]) == 0
    report = capsys.readouterr().out
    assert verdict in report if verdict else "Predictor" not in report


# Requests

ONE = np.ones((1, 1), np.float32)


def exported(net, **params):
    for name, value in params.items():
        workspace.FeedBlob(name, value)
    return workspace.Predictor(*mobile_exporter.Export(workspace, net, params))


@pytest.mark.parametrize("placeholders", ["exported", "published", "none"])
@pytest.mark.parametrize("short", [[ONE], {"a": ONE}], ids=["list", "dict"])
def test_a_missing_input_raises(placeholders, short):
    (net := core.Net("sum")).Add(["a", "b"], "y")
    init = core.Net("init")
    for name in "ab" if placeholders == "published" else "":
        init.ConstantFill([], name, shape=[1])
    predictor = exported(net) if placeholders == "exported" else workspace.Predictor(init, net)
    for _ in range(2):
        with pytest.raises(ValueError, match='input "b" has no value'):
            predictor.run(short)
        assert predictor.run([ONE, 2 * ONE]) == [3]


def test_a_weight_of_one_zero_is_no_placeholder():
    brew.fc(model := model_helper.ModelHelper(), "x", "y", 1, 1, weight_init=("ConstantFill", {}))
    assert workspace.Predictor(model.param_init_net, model.net).run([ONE]) == [0]
    assert exported(model.net, y_b=ONE[0], y_w=0 * ONE).run([ONE]) == [1]


def test_a_list_reaches_an_input_that_is_no_operators_first():
    (net := core.Net("lookup")).Gather(["table", "row"], "y")
    assert exported(net, table=np.float32([5, 6, 7])).run([np.int32([2])]) == [7]


def test_a_weight_is_replaced_for_one_request():
    (net := core.Net("product")).Mul(["x", "w"], "y")
    predictor = exported(net, w=2 * ONE)
    for request, y in (([ONE, 5 * ONE], 5), ([ONE], 2), ({"x": ONE, "w": 7 * ONE}, 7), ({"x": ONE}, 2)):
        assert predictor.run(request) == [y]
    with pytest.raises(core.OperatorError):
        predictor.run({"x": np.ones(2, np.float32), "w": np.ones(3, np.float32)})
    assert predictor.run([ONE]) == [2]


def add_into(inputs, outputs):
    inputs[0].data[...] += inputs[1].data


WRITERS = {
    "in place": lambda net: net.Add(["w", "x"], "w"),
    "weighted sum": lambda net: net.WeightedSum(["w", "one", "x", "one"], "w"),
    "scatter": lambda net: net.ScatterWeightedSum(["w", "one", net.Const(np.int32([0])), "x", "one"], "w"),
    "alias": lambda net: net.Add([net.Alias("w", "view"), "x"], "view"),
    "python": lambda net: net.Python(add_into)(["w", "x"], []),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_writes_into_weights_and_inputs_last_for_one_request(writer):
    net = core.Net("accumulating")
    net.Scale("x", "x", scale=2.0)
    WRITERS[writer](net)
    net.AddExternalOutput(net.Copy("w", "y"))
    predictor, x = exported(net, w=10 * ONE, one=ONE[0]), torch.ones(1, 1)
    answers = [predictor.run([each])[0] for each in (x, 5 * ONE, x, x.numpy())]
    assert answers == [12, 20, 12, 12]
    assert x == 1


def test_threads_get_their_own_answers():
    (net := core.Net("shared")).Add([net.Mul(["x", "w"], "w"), "x"], "y")
    predictor = exported(net, w=ONE)

    def ask(n):
        return predictor.run({"x": n * ONE, **({"w": 2 * ONE} if n % 2 else {})})[0].item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(200))) == [n * (2 + n % 2) for n in range(200)]


# Outputs

BY_PRODUCTS = {
    **dict.fromkeys((*KINDS, "Concat", "DepthConcat", "LRN", "Reshape"), 2),
    **dict.fromkeys(("GroupNorm", "InstanceNorm", "LayerNorm"), 3),
    "SpatialBN": 5,
}
ALL_RESULTS = {
    *("Adagrad", "Adam", "MomentumSGD", "MomentumSGDUpdate", "RmsProp", "SparseAdagrad", "SparseAdam"),
    *("SparseMomentumSGDUpdate", "DequeueBlobs", "EnqueueBlobs", "SafeDequeueBlobs", "SafeEnqueueBlobs", "Load"),
    *("LSTMUnit", "Python", "SoftmaxWithLoss", "Split", "TensorProtosDBInput", "Unique"),
    *("Adadelta", "DecayAdagrad", "Ftrl", "GFtrl", "RowWiseSparseAdagrad", "RowWiseSparseAdam", "SmartDecaySparseAdam"),
    *("SparseAdadelta", "SparseFtrl", "SparseStorm", "SparseWngrad", "Storm", "Wngrad", "YellowFin"),
    *("AddPadding", "BooleanMask", "DepthSplit", "If", "RemovePadding", "ScaleBlobs"),
    *("SpatialSoftmaxWithLoss", "TopK", "While"),
}


def outputs_of(net):
    return mobile_exporter.Export(workspace, net, [])[1].external_output


@pytest.mark.parametrize(("kind", "count"), BY_PRODUCTS.items())
def test_a_by_product_is_exported_only_if_it_is_declared(kind, count):
    y, *others = getattr(net := core.Net("scratch"), kind)("x", count, always=True)
    assert outputs_of(net) == [y]
    net.AddExternalOutput(others[-1])
    assert outputs_of(net) == [others[-1], y]


def test_a_recurrent_net_exports_its_states_alone():
    add_loop(net := core.Net("loop"), lambda step, row: row)
    assert outputs_of(net) == ["after_all", "after_last"]


def test_every_operator_with_several_outputs_has_been_considered():
    counts = {kind: registry.entry(kind).schema.outputs for kind in registry.operator_types() if "Grad" not in kind}
    several = {kind for kind, count in counts.items() if (count if isinstance(count, int) else count[1]) not in (0, 1)}
    assert several - ALL_RESULTS == {*BY_PRODUCTS, "RecurrentNetwork", "Free"}


def test_a_models_reader_takes_its_shard():
    model, path = model_helper.ModelHelper(), RECORDED / "examples.minidb"
    model.TensorProtosDBInput([], ["image", "label"], 3, path, "minidb", num_shards=2, shard_id=1)
    workspace.RunNetOnce(model.GetCompleteNet())
    assert workspace.FetchBlob("label").tolist() == RESULTS["shard"][0][1][1]

import numpy as np
import pytest

from c2dropout import brew, core, model_helper, workspace
from c2dropout.predictor import constants, mobile_exporter, predictor_exporter, predictor_py_utils
from c2dropout.proto import caffe2_pb2
from tests.files.support import RECORDED, RESULTS, cases

INIT, PREDICT = ((RECORDED / name).read_bytes() for name in ("init_net.pb", "predict_net.pb"))


def assert_predicted(y):
    np.testing.assert_allclose(y, RESULTS["y"], rtol=1e-5)


def test_the_originals_nets_predict_and_leave_the_workspace_alone():
    workspace.FeedBlob("fc_w", np.array(7))
    predictor = workspace.Predictor(INIT, PREDICT)
    first = predictor.run([cases.X])[-1]
    predictor.run([cases.X * 2])
    assert_predicted(first)
    assert_predicted(predictor.run({"data": cases.X})[-1])
    assert dict(workspace.blobs) == {"fc_w": 7}


def test_data_may_be_the_last_input():
    net = caffe2_pb2.NetDef.FromString(PREDICT)
    net.external_input[:] = ["fc_w", "fc_b", "data"]
    assert_predicted(workspace.Predictor(INIT, net).run([cases.X])[-1])


def test_weights_may_come_from_the_workspace():
    cases.model()
    assert_predicted(workspace.Predictor(b"", PREDICT).run([cases.X])[-1])


@pytest.mark.parametrize(
    ("nets", "inputs", "message"),
    [
        ((PREDICT, INIT), [], "swapped"),
        ((INIT[:-3], PREDICT), [], "init_net is cut short"),
        ((b"version https://git-lfs.github.com/spec/v1\n", PREDICT), [], "init_net is a Git LFS pointer"),
        ((INIT, b""), [], "no operators"),
        ((INIT, "predict_net.pb"), [], "got a str"),
        ((b"", PREDICT), [cases.X], '"fc_w" has no value'),
        ((INIT, PREDICT), {"dta": cases.X}, "did you mean data"),
        ((INIT, PREDICT), [cases.X] * 4, "got 4 arrays"),
        ((INIT, PREDICT), cases.X, "a list or a dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named(nets, inputs, message):
    with pytest.raises((ValueError, TypeError, core.OperatorError), match=message):
        workspace.Predictor(*nets).run(inputs)


def test_mobile_export(device):
    m = cases.model()
    init, predict = mobile_exporter.Export(workspace, m.net, m.params)
    original = caffe2_pb2.NetDef.FromString(INIT)
    for op in original.op:
        op.ClearField("name")
    assert init == original
    assert (predict.external_input, predict.external_output) == (["data", "fc_w", "fc_b"], ["y"])
    for op in init.op:
        op.device_option.CopyFrom(core.CurrentDeviceScope())
    workspace.ResetWorkspace()
    assert_predicted(*workspace.Predictor(init, predict).run([cases.X]))


@pytest.mark.parametrize("dtype", ["float32", "int32", "int64", "bool", "uint8"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 1)])
def test_an_init_net_holds_the_array(dtype, shape):
    net, array = caffe2_pb2.NetDef(), np.full(shape, 3).astype(dtype)
    mobile_exporter.add_tensor(net, "x", array)
    workspace.RunNetOnce(net)
    np.testing.assert_array_equal(workspace.FetchBlob("x"), array, strict=True)


@pytest.mark.parametrize("strings", [[], [[b"a", b""], [b"\xff\0", b"d"]], b"alone"], ids=["none", "matrix", "scalar"])
def test_an_init_net_holds_strings(strings):
    workspace.FeedBlob("names", array := np.array(strings, object))
    (net := core.Net("naming")).Print("names", [])
    init, _ = mobile_exporter.Export(workspace, net, ["names"])
    workspace.ResetWorkspace()
    workspace.RunNetOnce(init.SerializeToString())
    np.testing.assert_array_equal(workspace.FetchBlob("names"), array, strict=True)


def test_use_ideep_must_be_false():
    m = cases.model()
    meta = predictor_exporter.PredictorExportMeta(m.net, m.params, ["data"], ["y"], {"data": [1, 3], "y": [1, 2]})
    with pytest.raises(ValueError, match="use_ideep is not supported"):
        predictor_exporter.save_to_db("minidb", "db", meta, use_ideep=True)
    predictor_exporter.save_to_db("minidb", "db", meta, use_ideep=False)
    assert predictor_py_utils.GetBlobs(predictor_exporter.load_from_db("db", "minidb"), meta.inputs_name()) == ["data"]


def test_an_init_net_refuses_what_it_cannot_hold():
    with pytest.raises(TypeError, match='"x" holds float64'):
        mobile_exporter.add_tensor(caffe2_pb2.NetDef(), "x", np.ones(1))


@pytest.mark.parametrize("path", [RECORDED / "predictor.minidb", "ours"], ids=["original", "ours"])
def test_an_exported_database_predicts(device, path):
    m = cases.model()
    meta = predictor_exporter.PredictorExportMeta(m.net, m.params, ["data"], ["y"], shapes={"y": [1, 2]})
    with pytest.raises(ValueError, match='shape of "data" is unknown'):
        predictor_exporter.save_to_db("minidb", "ours", meta)
    workspace.FeedBlob("data", cases.X[:1])
    predictor_exporter.save_to_db("minidb", "ours", meta)
    workspace.ResetWorkspace()
    net = predictor_exporter.prepare_prediction_net(path, "minidb")
    assert workspace.FetchBlob("data").shape == (1, 3)
    workspace.FeedBlob("data", cases.X)
    workspace.RunNet(net)
    assert_predicted(workspace.FetchBlob("y"))
    loaded = predictor_exporter.load_from_db(path, "minidb")
    assert predictor_py_utils.GetBlobs(loaded, constants.PARAMETERS_BLOB_TYPE) == ["fc_w", "fc_b"]
    assert predictor_py_utils.GetNet(loaded, constants.PREDICT_NET_TYPE).external_output == ["y"]


def test_the_exporters_have_caffe2s_names():
    from caffe2.python.predictor import predictor_exporter as aliased

    assert aliased is predictor_exporter


@pytest.mark.parametrize("helper", ["dropout", "alpha_dropout", "fused_dropout"])
def test_no_mask_of_test_mode_becomes_an_output(helper):
    getattr(brew, helper)(model := model_helper.ModelHelper(), "data", "y", is_test=True)
    (y,) = workspace.Predictor(*mobile_exporter.Export(workspace, model.net, [])).run([cases.X])
    assert np.array_equal(y, cases.X)

import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings

from c2dropout import core, model_helper, workspace
from c2dropout.files import minidb
from c2dropout.proto import caffe2_pb2
from tests.files.support import RECORDED, RESULTS, cases, damaged, load, run, save

EXAMPLES = str(RECORDED / "examples.minidb")


def labels(batch_size):
    run("TensorProtosDBInput", "reader", ["image", "label"], batch_size=batch_size)
    return workspace.FetchBlob("label").tolist()


@pytest.fixture
def lmdb_copy():
    with pytest.importorskip("lmdb").open("lmdb") as environment, environment.begin(write=True) as transaction:
        for key, value in minidb.read(EXAMPLES):
            transaction.put(key, value)
    yield "lmdb"
    workspace.ResetWorkspace()
    gc.collect()


@pytest.mark.parametrize("name", cases.READS)
def test_batches_are_the_originals(device, name):
    assert cases.batches(EXAMPLES, name) == RESULTS[name]


def test_lmdb_gives_the_same_batches_to_several_readers(lmdb_copy):
    for name in cases.READS:
        assert cases.batches(lmdb_copy, name, "lmdb") == RESULTS[name]


@pytest.mark.parametrize("kept", [0, 0.01, 0.7, 0.99])
def test_a_truncated_lmdb(lmdb_copy, kept):
    os.truncate("lmdb/data.mdb", int(os.path.getsize("lmdb/data.mdb") * kept))
    with pytest.raises(core.OperatorError, match="truncated"):
        run("CreateDB", [], "reader", db=lmdb_copy, db_type="lmdb")


def test_an_lmdb_that_its_writer_left_open(lmdb_copy):
    lmdb = pytest.importorskip("lmdb", minversion="3")  # Some older releases open a folder twice.
    with lmdb.open(lmdb_copy), pytest.raises(core.OperatorError, match=r'still has "lmdb" open; call env.close\(\)'):
        run("CreateDB", [], "reader", db=lmdb_copy, db_type="lmdb")
    assert cases.batches(lmdb_copy, "batch", "lmdb") == RESULTS["batch"]


def test_the_models_method_takes_no_reader():
    model = model_helper.ModelHelper()
    with pytest.raises(ValueError, match=r"give yours to model\.net\.TensorProtosDBInput"):
        model.TensorProtosDBInput([model.CreateDB("reader", Path("db"), "minidb")], ["x"], batch_size=2)
    with pytest.raises(TypeError, match="needs db and db_type"):
        model.TensorProtosDBInput([], ["x"], batch_size=2, db="db")
    assert not model.Proto().op


def test_without_the_package_lmdb_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "lmdb", None)
    with pytest.raises(core.OperatorError, match=r"c2dropout\[lmdb\]"):
        run("CreateDB", [], "reader", db="lmdb", db_type="lmdb")


def test_a_saved_reader_goes_on_where_it_was():
    run("CreateDB", [], "reader", db=EXAMPLES, db_type="minidb", num_shards=2)
    assert labels(2) == [0, 2]
    save("reader")
    workspace.ResetWorkspace()
    load("reader")
    assert labels(3) == [4, 0, 2]


def test_damage_is_never_taken_for_the_end():
    Path("db").write_bytes(Path(EXAMPLES).read_bytes()[:-1])
    run("CreateDB", [], "reader", db="db", db_type="minidb")
    assert labels(4) == [0, 1, 2, 3]
    for _ in range(2):
        with pytest.raises(core.OperatorError, match="truncated"):
            labels(1)


def test_records_that_do_not_fit():
    with pytest.raises(core.OperatorError, match='no file "db"'):
        run("CreateDB", [], "reader", db="db", db_type="minidb")
    examples = [caffe2_pb2.TensorProtos(protos=[{"dims": [n], "float_data": [0] * n}]) for n in (1, 2)]
    minidb.write("db", [(b"key", example.SerializeToString()) for example in examples])
    run("CreateDB", [], "reader", db="db", db_type="minidb")
    with pytest.raises(core.OperatorError, match=r'differ in "x": float32 \[1\] and float32 \[2\]'):
        run("TensorProtosDBInput", "reader", "x", batch_size=2)
    with pytest.raises(core.OperatorError, match="1 tensors for 2 outputs"):
        labels(1)
    run("CreateDB", [], "reader", db="db", db_type="minidb", num_shards=3, shard_id=2)
    with pytest.raises(core.OperatorError, match="too few records for shard 2"):
        labels(1)


@settings(max_examples=200)
@given(damaged("examples.minidb"))
def test_a_damaged_data_set_is_read_or_refused(content):
    Path("db").write_bytes(content)
    try:
        run("CreateDB", [], "reader", db="db", db_type="minidb")
        assert len(labels(6)) == 6
    except core.OperatorError as error:
        assert isinstance(error.__cause__, ValueError)
        assert '"db"' in str(error)


def test_a_net_with_input_and_checkpoints_has_a_gradient():
    run("CreateDB", [], "reader", db=EXAMPLES, db_type="minidb")
    net = core.Net("train")
    image, _ = net.TensorProtosDBInput("reader", ["image", "label"], batch_size=2)
    weight = net.ConstantFill([], "w", shape=[2, 1, 2], value=1.0)
    x = net.StopGradient(net.Cast(image, "x", to=core.DataType.FLOAT), "x")
    loss = net.AveragedLoss(net.Mul([x, weight], "y"), "loss")
    net.Checkpoint([net.Iter([], "iter"), weight, "reader"], [], db="at%d", db_type="minidb")
    net.AddGradientOperators([loss])
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob("w_grad").ravel().tolist() == [0, 50, 0.25, 50]
    assert os.listdir() == ["at1"]
    assert workspace.InferShapesAndTypes([net])[0]["w"] == [2, 1, 2]


def test_a_models_input_takes_an_operators_keywords():
    model = model_helper.ModelHelper()
    model.TensorProtosDBInput([], ["image", "label"], 2, "db", "minidb", name="input")
    assert [op.name for op in model.Proto().op] == ["input"]

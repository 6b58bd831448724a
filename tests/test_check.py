"""`c2dropout check` of a script, and its table of a net's layers."""

import re
import sys

import numpy as np
import pytest

from c2dropout import brew, cli, model_helper, workspace
from c2dropout.predictor import mobile_exporter
from tests.support import ROOT

LACKING = """
import caffe2.python.layers.fc  # module caffe2.python.layers.fc
from caffe2.python import brew as b, cnn, core, schema, workspace  # module caffe2.python.schema
from caffe2.python.model_helper import ModelHelper, NoName  # name caffe2.python.model_helper.NoName
from caffe2.python.models import nothing  # module caffe2.python.models.nothing
from caffe2.proto import caffe2_pb2
import caffe2.python.optimizer
from caffe2.python.core import *
raise SystemExit("it must not be run")
schema.Struct(); lost_model = schema.Model(); lost_model.Layer()
ws = workspace
ws.C.Nothing()  # name ws.C.Nothing
caffe2.python.optimizer.build_nothing()  # name caffe2.python.optimizer.build_nothing
caffe2_pb2.TensorProto.NOTHING  # name caffe2_pb2.TensorProto.NOTHING
m = ModelHelper()
m.NoOp("x")  # operator or method NoOp
m.param_init_net.NoFill([], "w")  # operator or method NoFill
m.net.no_method()  # name Net.no_method
m.Relu("x").Sigmoid().OnABlob()  # operator or method OnABlob
b.fc(m, "x", "y", 1, 1, ("OddFill", {}))  # operator OddFill
b.no_helper(m)  # name b.no_helper
b.db_input(m, db_type="leveldb")  # database type leveldb
CreateOperator("ByStar", [], [])  # operator ByStar
kind = "ByName"
core.CreateOperator(kind, [], [])  # operator ByName
def passed(helper): helper.Passed()  # operator or method Passed
def named(thing): thing.step_net.Named()  # operator or method Named
def helped(h, brew): brew.relu(h, "x", "y"); h.Helped()  # operator or method Helped
def filled(f): f.param_init_net.XavierFill([], "w"); f.Filled()  # operator or method Filled
def cased(trainModel): trainModel.Cased()  # operator or method Cased
def counted(net2): net2.Counted()  # operator or method Counted
core.C.create_db("LevelDB", "path", core.C.Mode.new)  # database type LevelDB
def read(db_type="rocksdb"): pass  # database type rocksdb
b.fc(m, "x", "y", 1, 1, ("EvenFill", dict(a=1)))  # operator EvenFill
if hasattr(m, "other"): workspace.Unasked  # name workspace.Unasked
try: workspace.Tried  # name workspace.Tried
except: pass
passed(m)
class Mine(cnn.CNNModelHelper):
    def Layer(self): self.InAClass()  # operator or method InAClass
workspace = workspace.NoValue  # name workspace.NoValue
"""

SOUND = """
import os, numpy, other_library.part
from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, model_helper, optimizer, workspace
import caffe2.python.scope
caffe2.python.utils.MakeArgument
@brew.Register
def mine(model): return model.Conv("x").Relu()
@core.register_operator("MyOp", inputs=1, outputs=1)
def my_op(op): pass
class Mine(model_helper.ModelHelper):
    def Layer(self): return self.Sum("x")
class Plain:
    def Fit(self): self.Whatever()
def copy(net, model, workspace):
    net.CopyFrom(net); net.HasField("name"); model.Layer(); model.Fit(); workspace.anything
def solve(model): model.Solve()
solve(other_library.Model(choices=["lmdb", "leveldb"]))
net = other_library.load(); net.Forward()
m = model_helper.ModelHelper(); m.mine = 1; workspace.extra = 2
brew.mine(m).MyOp(m.mine, workspace.extra, m._devices); m.net.Proto().op.add(); Mine().Layer()
core.CreateOperator("MyOp", "x", "y"); core.DataType.FLOAT; "m.NoOp()".Title()
optimizer = optimizer.build_sgd(m, 0.1); optimizer.base_learning_rate
"""


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    def run(*arguments, **files):
        for name, content in files.items():
            (path := tmp_path / f"{name.replace('__', '/')}.py").parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        code = cli.main(["check", *map(str, arguments or ["script.py"])])
        return code, "".join(capsys.readouterr()).replace(f"{tmp_path}/", "")

    monkeypatch.chdir(tmp_path)
    return run


def test_everything_that_a_script_lacks_is_listed_with_its_line(check):
    lines = enumerate(LACKING.splitlines(), 1)
    expected = [f"  script.py:{number}: {line.partition('  # ')[2]}\n" for number, line in lines if "  # " in line]
    assert check(script=LACKING) == (1, "".join(["Not supported:\n", *expected]))


def test_a_sound_script_raises_no_alarm(check):
    unread = "Not read, since they are not in the script's folder: other_library\n"
    assert check(script=SOUND) == (0, f"{unread}Not supported: none\n")
    for example in (ROOT / "examples").glob("*.py"):
        status, output = check(example)
        assert (status, re.sub(r"\ANot read, .*\n", "", output)) == (0, "Not supported: none\n")


@pytest.mark.parametrize(
    "script",
    [
        "try:\n from caffe2.python import schema\nexcept ImportError: pass",
        "from caffe2.python import core\nif hasattr(core, 'X'): core.X",
        "from caffe2.python import core\nif core.IsOperator('X'): core.Net('n').X()",
    ],
)
def test_what_a_script_allows_for_is_no_failure(check, script):
    code, report = check(script=script)
    assert code == 0
    assert "allows for that:\n  script.py:2: " in report


def test_the_scripts_own_modules_are_followed(check):
    assert check(
        script="import shared, tools.a\nfrom caffe2.python.models.mine import build\nshared.core.Nothing\n"
        "from shared import *\nmodel_helper.ModelHelper(); unbound_net.Forward(); core.ByStar",
        shared="from caffe2.python import core, model_helper\nimport script\nfrom shared import *",
        tools__a="from . import b",
        tools__b="import caffe2.python.task",
        caffe2__python__models__mine="raise SystemExit\ndef build(model): model.NoOp()",
    ) == (
        1,
        "Not supported:\n  script.py:3: name shared.core.Nothing\n  script.py:5: name core.ByStar\n"
        "  caffe2/python/models/mine.py:2: operator or method NoOp\n  tools/b.py:1: module caffe2.python.task\n",
    )


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8-sig", "shift_jis"])
def test_any_encoding(check, encoding):
    script = f"# coding: {encoding.removesuffix('-sig')}\r\nimport caffe2.python.task  # §\r\n"
    assert check(script=script.encode(encoding)) == (1, "Not supported:\n  script.py:2: module caffe2.python.task\n")


@pytest.mark.parametrize("line", ['print "x"', "try: pass\nexcept E, e: pass", "x = 0777", "x = 1L", "raise E, 'x'"])
def test_python_2_is_named(check, line):
    if "except" in line and sys.version_info >= (3, 14):
        pytest.skip("this is valid again in Python 3.14")
    for files in ({"script": line}, {"script": "import old", "old": line}):
        code, report = check(**files)
        assert code == 2
        assert re.search(r"\.py:\d: .*looks like Python 2", report)


@pytest.mark.parametrize("content", [b"x = (", b"\xff\xfe", b"a\0", b"-" * 100_000 + b"1"], ids=range(4))
def test_a_file_that_is_not_python(check, content):
    code, report = check(script=content)
    assert (code, report[:20], "Python 2" in report) == (2, "c2dropout: script.py", False)


@pytest.fixture
def nets(tmp_path):
    model = model_helper.ModelHelper(name="small")
    hidden = brew.fc(model, brew.relu(model, brew.conv(model, "data", "conv", 3, 4, 3), "conv"), "fc", 144, 144)
    model.net.Flatten(model.net.FC([hidden, "fc_w", "fc_b"], "tied"), "conv")
    workspace.RunNetOnce(model.param_init_net)
    workspace.FeedBlob("data", np.zeros((1, 3, 8, 8), np.float32))
    for name, net in zip(
        ("init.pb", "net.pb"), mobile_exporter.Export(workspace, model.net, model.params), strict=True
    ):
        (tmp_path / name).write_bytes(net.SerializeToString())
    return "net.pb", "init.pb"


def test_a_nets_layers(check, nets):
    code, report = check(*nets, "--input", "data=2,3,8,8")
    assert code == 0
    assert report.splitlines()[1:8] == [
        "#  Operator  Output  Shape         Parameters",
        "0  Conv      conv    [2, 4, 6, 6]         112",
        "1  Relu      conv    [2, 4, 6, 6]",
        "2  FC        fc      [2, 144]          20,880",
        "3  FC        tied    [2, 144]",
        "4  Flatten   conv    [2, 144]",
        "It has 20,992 parameters.",
    ]


def test_layers_with_less_to_go_on(check, nets):
    report = check(*nets)[1]
    assert "It has 20,992 parameters" in report
    assert "Warnings: none" in report
    assert check(nets[0])[1].count("?") == 5
    report = check(*nets, "--input", "data=2,3,9,9")[1]
    assert report.count("?") == 3
    assert 'Warnings:\n  FC (operator 2 of net "small' in report
    code, report = check(*nets, "--input", "date=1")
    assert code == 2
    assert 'has no input "date"; did you mean data?' in report


@pytest.mark.parametrize("text", ["data", "data=1,x", "data=-1", "data=1:nn", "data=" + "9" * 30, "d=" + "99999," * 9])
def test_a_malformed_input_is_named(check, capsys, text):
    with pytest.raises(SystemExit, match="2"):
        check("net.pb", "--input", text)
    assert re.search("NAME=SHAPE, as in|one of torch's|too large", capsys.readouterr().err)

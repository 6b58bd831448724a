"""The `caffe2` alias, and the command line."""

import importlib

import pytest

import c2dropout
from c2dropout import compat
from tests.support import run_python

SCRIPT = """
import sys
import numpy as np
import caffe2.python.workspace
from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, model_helper, workspace
from caffe2.python.model_helper import ModelHelper
import sibling

if __name__ == "__main__":
    workspace.GlobalInit(["caffe2", "--caffe2_log_level=0"])
    model = ModelHelper(name="m")
    with core.DeviceScope(core.DeviceOption(caffe2_pb2.CPU)):
        brew.dropout(model, "x", "y", ratio=0.5, is_test=0)
    workspace.FeedBlob("x", np.ones(64, np.float32))
    caffe2.python.workspace.RunNetOnce(model.net)
    print(sorted(set(workspace.FetchBlob("y").tolist())), sibling.NAME, sys.argv[1:])
    sys.exit(3)
"""


def test_each_alias_is_the_module_itself():
    compat.install()
    compat.install()
    for alias, name in compat._ALIASES.items():
        module = importlib.import_module(alias)
        assert module is importlib.import_module(name)
        assert module.__spec__.name == name


@pytest.mark.parametrize(
    "statement",
    [
        "import caffe2.python.onnx",
        "from caffe2.python import onnx",
        "import caffe2.contrib.x",
        "from caffe2.proto import hsm_pb2",
    ],
)
def test_a_module_that_we_lack_says_so(statement):
    compat.install()
    with pytest.raises(ModuleNotFoundError, match=r"'caffe2\..*c2dropout does not provide"):
        exec(statement)


def test_predictor_constants_are_imported_as_caffe2s_trainers_do():
    compat.install()
    from caffe2.python.predictor_constants import predictor_constants

    assert predictor_constants.GLOBAL_INIT_NET_TYPE == "GLOBAL_INIT_NET_TYPE"


def test_a_missing_name_in_a_module_is_an_import_error():
    compat.install()
    with pytest.raises(ImportError, match="RemapEntry"):
        exec("from caffe2.python.core import RemapEntry")


def test_the_alias_is_not_there_until_installed():
    assert "No module named 'caffe2'" in run_python("-c", "import c2dropout.compat, caffe2", check=False).stderr


def test_run_passes_arguments_and_the_exit_status(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "sibling.py").write_text("NAME = 'beside'")
    done = run_python("-m", "c2dropout", "run", tmp_path / "script.py", "--", "--help", "-x", check=False)
    assert (done.returncode, done.stdout) == (3, "[0.0, 2.0] beside ['--', '--help', '-x']\n"), done.stderr


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_run_reaches_the_scripts_workers(tmp_path, method):
    (tmp_path / "script.py").write_text(
        "import multiprocessing\n"
        "from caffe2.python import core\n"
        "def work(name): return core.IsOperator(name)\n"
        "if __name__ == '__main__':\n"
        "    from concurrent.futures import ProcessPoolExecutor\n"
        f"    with ProcessPoolExecutor(1, multiprocessing.get_context({method!r})) as pool:\n"
        "        print(pool.submit(work, 'Dropout').result())\n"
    )
    assert run_python("-m", "c2dropout", "run", tmp_path / "script.py", timeout=120).stdout == "True\n"


def test_run_names_a_missing_script():
    done = run_python("-m", "c2dropout", "run", "nowhere.py", check=False)
    assert done.returncode == 2
    assert "there is no file nowhere.py" in done.stderr


def test_info():
    lines = run_python("-m", "c2dropout", "info").stdout.splitlines()
    facts = {line[:16].strip(): line[17:] for line in lines}
    assert facts["c2dropout"] == c2dropout.__version__
    assert {"torch", "protobuf", "instruction set", "NVRTC", "cuDNN"} <= facts.keys()
    assert facts.get("cuda") == "no device" or "DEFAULT (nvrtc), CUDNN" in facts["cuda:0"]

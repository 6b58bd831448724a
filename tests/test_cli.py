"""The command's `run` and `info`. core/test_net_files.py has `check`."""

import pytest

import c2dropout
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

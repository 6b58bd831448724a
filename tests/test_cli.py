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


OLD_NUMPY = """
import multiprocessing, sys
loaded = "numpy" in sys.modules
import numpy.random
import numpy as np
def work():
    total = np.asscalar(np.product(np.array([2.5, 3], np.float).astype(np.int)))
    return total, np.zeros(1, np.object).dtype.name, np.fromstring(b"ab", np.uint8).tolist(), np.bool(1) == True
if __name__ == "__main__":
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        print(loaded, work() == pool.apply(work) == (6, "object", [97, 98], True))
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_run_gives_a_script_and_its_workers_the_old_numpy_when_they_import_it(tmp_path, method):
    (tmp_path / "script.py").write_text(OLD_NUMPY)
    assert run_python("-m", "c2dropout", "run", tmp_path / "script.py", method).stdout == "False True\n"


def test_the_alias_alone_leaves_numpy_as_it_is():
    code = "import c2dropout.cli; c2dropout.compat.install(); import numpy; print('asscalar' in vars(numpy))"
    assert run_python("-c", code).stdout == "False\n"


@pytest.mark.parametrize("place", ["", "caffe2/python/examples", "caffe2/python/models/mine"])
def test_run_finds_the_models_of_the_scripts_tree_and_nothing_else_of_it(tmp_path, place):
    files = {
        "caffe2/__init__.py": "raise SystemExit('the package')",
        "caffe2/python/timeout_guard.py": "raise SystemExit('a module of ours')",
        "caffe2/python/schema.py": "raise SystemExit('a core module')",
        "caffe2/python/models/sizes.py": "WIDTH = 7",
        "caffe2/python/models/mine/layers.py": "from caffe2.python.models.sizes import WIDTH",
        f"{place or '.'}/train.py": "import caffe2.python.models.mine.layers as layers, caffe2.python.timeout_guard\n"
        "print(layers.WIDTH)\nimport caffe2.python.schema",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    done = run_python("-m", "c2dropout", "run", tmp_path / place / "train.py", check=False)
    assert done.stdout == "7\n", done.stderr
    assert "'caffe2.python.schema': c2dropout does not provide" in done.stderr

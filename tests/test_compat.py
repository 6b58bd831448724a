"""The `caffe2` alias."""

import importlib

import pytest

from c2dropout import compat
from tests.support import run_python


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

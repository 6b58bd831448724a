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
        "import caffe2.python.schema",
        "from caffe2.python import schema",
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
    with pytest.raises(ImportError, match="NoSuchName"):
        exec("from caffe2.python.core import NoSuchName")


def test_the_alias_is_not_there_until_installed():
    assert "No module named 'caffe2'" in run_python("-c", "import c2dropout.compat, caffe2", check=False).stderr


@pytest.mark.parametrize(
    "supply",
    [
        "import caffe2.python.models; caffe2.python.models.__path__.append(folder)",
        "m = sys.modules['caffe2.python.models'] = type(sys)('caffe2.python.models'); m.__path__ = [folder]",
        "m = sys.modules['caffe2.python.models.mine'] = type(sys)('mine'); m.__path__ = [folder + '/mine']",
        "m = sys.modules['caffe2.python.models.mine.sizes'] = type(sys)('sizes'); m.WIDTH = 7",
    ],
)
def test_a_runner_can_supply_modules_under_caffe2s_names(tmp_path, supply):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "sizes.py").write_text("WIDTH = 7")
    code = (
        f"import sys, c2dropout.compat; c2dropout.compat.install(); folder = {str(tmp_path)!r}; {supply}\n"
        "import caffe2.python.models.mine.sizes as a\nfrom caffe2.python.models.mine import sizes as b\n"
        "print(a.WIDTH, a is b)"
    )
    assert run_python("-c", code).stdout == "7 True\n"

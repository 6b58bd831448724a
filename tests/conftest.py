import copy
import inspect
import os
import re

import pytest
import torch
from hypothesis import HealthCheck, settings

from c2dropout import _warnings, core, workspace
from c2dropout.core import registry
from c2dropout.kernels import plans
from tests.core.runtime.auditing import audit
from tests.support import DEVICES, option_for

settings.register_profile(
    "tests",
    max_examples=int(os.environ.get("HYPOTHESIS_EXAMPLES", "25")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture, HealthCheck.differing_executors],
)
settings.load_profile("tests")
os.environ.update(CAFFE2_FULL_GRAD_CHECK="1", CAFFE2_ASSERT_SHAPEINFERENCE="1")

_TAKES_SECONDS = re.compile(
    r"run_python|new_interpreter|subprocess|fresh_compiler|torchrun|/(stress|parallel)/"
    r"|test_(cli|examples|char_rnn|statistics|benchmarks|cuda_compiler|openmp)\.py"
)

# If several threads make MKL's first vector call, one may get a less accurate kernel (pytorch/pytorch#188792).
torch.ones(1).exp()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run one case of each test, and none that takes seconds")


def _is_quick(item):
    """Those that start processes, compile or train are not."""
    source = f"{item.nodeid} {item.fixturenames} {inspect.getsource(item.function)}"
    return not item.get_closest_marker("slow") and not _TAKES_SECONDS.search(source)


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        first = {}
        for item in items:
            if not item.get_closest_marker("cuda"):
                first.setdefault((item.path, item.originalname), item)
        items[:] = filter(_is_quick, first.values())


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and torch finds none")


@pytest.fixture(autouse=True)
def clean_slate():
    workspace.SwitchWorkspace("default")
    workspace.ResetWorkspace()
    _warnings.warn_once.cache_clear()
    plans.runner.plans.clear()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def audited(request, monkeypatch):
    if "stress" not in request.path.parts:  # Those interrupt a run anywhere, and count what it leaves behind.
        audit(monkeypatch)


@pytest.fixture(params=DEVICES)
def device(request):
    """Runs the test within each device's scope."""
    with core.DeviceScope(option_for(request.param)):
        yield request.param


@pytest.fixture(params=["DEFAULT", "CUDNN"])
def engine(request):
    return request.param


@pytest.fixture
def fresh_compiler():
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    torch.compiler.reset()
    # Their keys do not cover our Python.
    with autograd_config.patch(enable_autograd_cache=False), inductor_config.patch(fx_graph_cache=False):
        yield


@pytest.fixture
def pretrained():
    """The name of a small model, which is in the hub's cache by now."""
    transformers, name = pytest.importorskip("transformers"), "sentence-transformers/all-MiniLM-L6-v2"
    try:
        transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"needs {name} from the Hugging Face hub: {error}")
    return name


@pytest.fixture
def scratch_registry(monkeypatch):
    """Undoes whatever the test registers."""
    registry.operator_types()
    for name in ("_entries", "_engine_names", "_global_preferences", "_operator_preferences"):
        monkeypatch.setattr(registry, name, copy.deepcopy(getattr(registry, name)))

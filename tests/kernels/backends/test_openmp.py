"""The kernels take their threads from torch's OpenMP runtime, whichever compiler built them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, run_python

pytestmark = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")

CHECK = """
import os, re, torch

def runtimes():
    return set(re.findall(r"/\\S*/lib[gi]?omp[^/\\s]*", open("/proc/self/maps").read()))

def threads():
    return len(os.listdir("/proc/self/task"))

of_torch = runtimes()
import numpy
from c2dropout import Key, functional

x, results = torch.from_numpy(numpy.ones(1 << 20, numpy.float32)), []
for count in (1, 3, 5):
    torch.set_num_threads(count)
    before = threads()
    results.append(functional.dropout(x, 0.5, key=Key(1)).numpy())
    assert threads() - before == (0 if count == 1 else 2), (count, before, threads())
    before = threads()
    x.sin()
    assert threads() == before, "torch has threads of its own"
assert all((each == results[0]).all() for each in results)
assert runtimes() == of_torch and len(of_torch) == 1, runtimes()
"""


def test_torch_and_the_kernels_share_one_team_of_the_size_that_was_set():
    run_python("-c", CHECK, cwd=ROOT)


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_no_compiler_is_asked_for_its_own_runtime(compiler, tmp_path):
    """Configures a build, which is far cheaper than making one."""
    nanobind = pytest.importorskip("nanobind")
    if missing := [tool for tool in (compiler, "cmake") if not shutil.which(tool)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}")
    options = [f"-DCMAKE_CXX_COMPILER={compiler}", f"-Dnanobind_DIR={nanobind.cmake_dir()}"]
    options += [f"-DPython_EXECUTABLE={sys.executable}", "-GUnix Makefiles"]
    subprocess.run(["cmake", "-S", ROOT, "-B", tmp_path, *options], check=True, capture_output=True)
    for name in ("_native.dir/link.txt", "kernels.dir/flags.make"):
        words = [Path(word).name for word in (tmp_path / "CMakeFiles" / name).read_text().split()]
        assert [word for word in words if re.match(r"-fopenmp|(-l|lib)[gi]?omp", word)] == []

"""A unittest base class that gives each test a clean workspace, and small helpers for tests."""

import os
import pathlib
import shutil
import tempfile
import unittest
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from c2dropout import core, workspace

__all__ = [
    "TestCase", "caffe2_flaky", "numOps", "randBlob", "randBlobFloat32", "randBlobsFloat32", "rand_array",
    "str_compare",
]  # fmt: skip


def rand_array(*dims: int) -> Any:
    """A float32 array of values between -0.5 and 0.5."""
    return np.random.uniform(-0.5, 0.5, dims).astype(np.float32)


def randBlob(name: str, type: Any, *dims: int, offset: float = 0.0) -> None:
    """Feeds a blob with values between `offset` and `offset + 1`."""
    workspace.FeedBlob(name, np.random.random(dims).astype(type) + offset)


def randBlobsFloat32(names: Iterable[str], *dims: int, offset: float = 0.0) -> None:
    """`randBlob` in float32, for each name."""
    for each in names:
        randBlob(each, np.float32, *dims, offset=offset)


def randBlobFloat32(name: str, *dims: int, offset: float = 0.0) -> None:
    """`randBlob` in float32."""
    randBlobsFloat32([name], *dims, offset=offset)


def numOps(net: core.Net) -> int:
    """How many operators a net has."""
    return len(net.Proto().op)


def str_compare(a: str | bytes, b: str | bytes, encoding: str = "utf8") -> bool:
    """Whether two strings are equal, where either may be bytes."""
    return len({each.decode(encoding) if isinstance(each, bytes) else each for each in (a, b)}) == 1


def caffe2_flaky(test_method: Callable[..., Any]) -> Callable[..., Any]:
    """Skips a test unless CAFFE2_RUN_FLAKY_TESTS is 1."""
    return unittest.skipUnless(os.environ.get("CAFFE2_RUN_FLAKY_TESTS") == "1", "it is marked as flaky")(test_method)


class TestCase(unittest.TestCase):
    """Empties the current workspace before and after each test. `self.ws` is a second, new `workspace.Workspace`."""

    def setUp(self) -> None:
        self.ws = workspace.Workspace()
        workspace.ResetWorkspace()

    def tearDown(self) -> None:
        workspace.ResetWorkspace()

    def make_tempdir(self) -> pathlib.Path:
        """A new folder, which is deleted after the test."""
        self.addCleanup(shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
        return pathlib.Path(folder)

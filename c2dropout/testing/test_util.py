"""A unittest base class that gives each test a clean workspace."""

import pathlib
import shutil
import tempfile
import unittest
from typing import Any

import numpy as np

from c2dropout import workspace

__all__ = ["TestCase", "rand_array"]


def rand_array(*dims: int) -> Any:
    """A float32 array of values between -0.5 and 0.5."""
    return np.random.uniform(-0.5, 0.5, dims).astype(np.float32)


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

"""The scripts that are too slow for this suite, such as the sanitizers', name only files that exist."""

import re
import subprocess

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("script", [ROOT / "Makefile", *sorted(ROOT.glob("tests/*.sh"))], ids=lambda path: path.name)
def test_the_paths_in_a_script_exist(script):
    patterns = re.findall(r"(?<![^\s=])tests/[\w/.{},]+(?![^\s:])", script.read_text())
    paths = subprocess.check_output(["bash", "-c", f"echo {' '.join(patterns)}"], text=True).split()
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []

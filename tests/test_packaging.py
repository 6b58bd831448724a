"""Builds from what git tracks, and runs the README's examples outside the checkout."""

import os
import shutil
import subprocess
import zipfile

import pytest

from tests.support import ROOT, python_blocks, run_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout, and a package index"),
]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's files, committed in a new repository."""
    folder = tmp_path_factory.mktemp("repository")
    listed = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for name in filter(lambda name: os.path.lexists(ROOT / name), listed.splitlines()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Test"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


def install_and_train(requirement, folder):
    site = folder / "site"
    run_python("-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", site, requirement)
    check = (
        "import sys\n"
        "paths = [module.__file__ for name, module in sys.modules.items() if name.startswith('c2dropout')]\n"
        f"assert all(path.startswith({str(site)!r}) for path in paths), paths\n"
    )
    code = "".join(python_blocks(ROOT / "README.md")) + check
    run_python("-c", code, cwd=folder, env={**os.environ, "PYTHONPATH": str(site)})


def test_a_wheel_from_the_sdist(repository, tmp_path):
    """The build runs in an isolated environment, which has no torch."""
    run_python("-m", "build", "--outdir", tmp_path, repository)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"c2dropout"}
    assert {"c2dropout/kernels/cuda/dropout.cuh", "c2dropout/py.typed"} <= set(names)
    install_and_train(wheel, tmp_path)


def test_a_git_url(repository, tmp_path):
    install_and_train(f"git+{repository.as_uri()}", tmp_path)

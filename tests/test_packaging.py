"""Builds from what git tracks, and runs the README's examples outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile

import pytest

from c2dropout.kernels import _native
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
        "paths = [m.__file__ for m in sys.modules.values() if getattr(m, '__name__', '').startswith('c2dropout')]\n"
        f"assert all(path.startswith({str(site)!r}) for path in paths), paths\n"
    )
    code = "".join(python_blocks(ROOT / "README.md")) + check
    run_python("-c", code, cwd=folder, env={**os.environ, "PYTHONPATH": str(site)})


def test_a_wheel_from_the_sdist(repository, tmp_path):
    """The build runs in an isolated environment, which has no torch."""
    run_python("-m", "build", "--outdir", tmp_path, repository)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info" not in name}
    sources = {
        os.path.relpath(os.path.join(folder, name), repository)
        for folder, _, names in os.walk(repository / "c2dropout", followlinks=True)
        for name in names
        if not name.endswith((".cc", ".pyc")) and not folder.endswith("binding")
    }
    assert shipped == {*sources, f"c2dropout/kernels/_native{sysconfig.get_config_var('EXT_SUFFIX')}"}
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        folders = {name.split("/")[1] for name in archive.getnames() if name.count("/") > 1}
    assert folders == {"c2dropout", "c2dropout.egg-info"}
    install_and_train(wheel, tmp_path)


def test_a_git_url(repository, tmp_path):
    install_and_train(f"git+{repository.as_uri()}", tmp_path)


def test_a_missing_compiler_is_named(repository, tmp_path):
    without = {**os.environ, "CXX": str(tmp_path / "no-compiler")}
    arguments = ["setup.py", "build_ext", "--build-temp", tmp_path, "--build-lib", tmp_path]
    failed = run_python(*arguments, cwd=repository, env=without, check=False)
    assert "They need a C++17 compiler" in failed.stderr.splitlines()[-1]
    assert "Traceback" not in failed.stderr


def test_a_clone_that_was_never_built_says_so(repository):
    """As after `pip install .`, when Python is started in the clone and so imports that."""
    # Without the site module, no editable install can supply the compiled part.
    failed = run_python("-B", "-S", "-c", "import c2dropout.kernels", cwd=repository, check=False)
    assert f"compiled kernels for this Python are not in {repository}" in failed.stderr


@pytest.fixture
def without_links(repository, tmp_path, monkeypatch):
    """A clone as git makes it on Windows' drives. Its cmake hands over the kernels that are built already."""
    subprocess.run(["git", "clone", "-qc", "core.symlinks=false", repository, tmp_path / "clone"], check=True)
    assert (tmp_path / "clone/c2dropout/operators").is_file()
    (tmp_path / "cmake").write_text(
        f"#!{sys.executable} -S\n"
        "import os, shutil, sys\n"
        "for folder in [each.partition('=')[2] for each in sys.argv if 'OUTPUT_DIRECTORY' in each]:\n"
        "    os.makedirs(folder, exist_ok=True)\n"
        f"    shutil.copy({_native.__file__!r}, folder)\n"
    )
    (tmp_path / "cmake").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return tmp_path / "clone"


@pytest.mark.parametrize("way", ["wheel", "sdist", "editable"])
def test_a_clone_without_links_installs_whole(without_links, tmp_path, way):
    def build(kind, source):
        run_python("-c", f"from setuptools.build_meta import *; build_{kind}({str(tmp_path)!r})", cwd=source)

    build(way, without_links)
    if way == "sdist":
        subprocess.run(["tar", "-xf", *tmp_path.glob("*.tar.gz")], cwd=tmp_path, check=True)
        build("wheel", next(tmp_path.glob("c2dropout-*/setup.py")).parent)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    # Without the site module, this environment's own install cannot supply what is missing.
    start = f"import site, sys; site.addsitedir('site'); sys.path.append({sysconfig.get_path('purelib')!r})\n"
    code = start + "import c2dropout.helpers, c2dropout.operators.collectives"
    run_python("-E", "-S", "-c", code, cwd=tmp_path)


def test_a_clone_without_links_is_not_built_in_place(without_links):
    failed = run_python("setup.py", "build_ext", "--inplace", cwd=without_links, check=False)
    assert failed.returncode
    assert "core.symlinks=true" in failed.stderr

"""The code and the commands in the README and docs run, and their links and names lead somewhere."""

import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from c2dropout import brew, model_helper
from tests.api import surface
from tests.parallel.launching import LOOPBACK
from tests.support import ROOT, python_blocks, run_python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
OPERATOR_PAGES = sorted((ROOT / "docs" / "operators").glob("*.md"))
FENCED = re.compile(r"^([ \t]*```.*)\n((?:.*\n)*?)[ \t]*```$", re.MULTILINE)
COMMAND = re.compile(r"(\w+=\S+ )*(c2dropout|make|pip|python|torchrun) .+")
each_page = pytest.mark.parametrize("page", PAGES + OPERATOR_PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCED.sub("", page.read_text())


def code_spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def commands(page):
    """The lines of shell blocks, the other forms that their comments offer, and the commands within sentences."""
    blocks = (body for fence, body in FENCED.findall(page.read_text()) if fence == "```sh")
    for line in (line for body in blocks for line in body.replace("\\\n", "").splitlines()):
        yield from filter(None, [line.partition("#")[0].strip(), line.partition("# or: ")[2]])
    yield from filter(COMMAND.fullmatch, code_spans(page))


COMMANDS = sorted({command for page in PAGES + OPERATOR_PAGES for command in commands(page)})


def starting(*programs):
    return [command for command in COMMANDS if re.match(rf"(\w+=\S+ )*({'|'.join(programs)}) ", command)]


@each_page
def test_every_block_is_of_a_kind_that_runs_or_is_only_output(page):
    assert {fence for fence, _ in FENCED.findall(page.read_text())} <= {"```python", "```sh", "```text"}


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name)
@pytest.mark.usefixtures("scratch_registry")
def test_code_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for number, block in enumerate(python_blocks(page)):
        (path := tmp_path / f"block{number}.py").write_text(block)  # TorchScript reads a function's source.
        exec(compile(block, str(path), "exec"), names)


@pytest.fixture
def checkout(tmp_path):
    """A copy of the folders that commands use or write into, with the files that they name, and our programs."""
    for name in ("benchmarks", "docs", "examples", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    model = model_helper.ModelHelper(name="published")
    brew.relu(model, brew.conv(model, "data", "conv", 3, 2, 3), "features")
    for name, net in {"NET": model.net, "predict_net.pb": model.net, "init_net.pb": model.param_init_net}.items():
        (tmp_path / name).write_bytes(net.Proto().SerializeToString())
    for name in ("script.py", "train.py"):
        (tmp_path / name).write_text("from caffe2.python import core\nassert core.IsOperator('Dropout')\n")
    (tmp_path / "FILE").write_text("the quick brown fox\n" * 300)
    launcher = "-m torch.distributed.run --local-addr=127.0.0.1"
    (tmp_path / "bin").mkdir()
    for name, arguments in {"python": "", "c2dropout": "-m c2dropout", "torchrun": launcher}.items():
        (program := tmp_path / "bin" / name).write_text(
            f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n'
        )
        program.chmod(0o755)
    return tmp_path


def shortened(command):
    """An example trains for one epoch. A benchmark would take minutes, so it only starts."""
    command = re.sub(r"\[(\w+)\]", r"\1", command)
    return command + (" --epochs 1" if " examples/" in command else " --help" if " -m benchmarks" in command else "")


@pytest.mark.parametrize("command", [each for each in COMMANDS if each not in starting("make", "pip")])
def test_a_command_runs(command, checkout):
    path = f"{checkout / 'bin'}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "GLOO_SOCKET_IFNAME": LOOPBACK}
    done = subprocess.run(
        shortened(command), shell=True, cwd=checkout, env=environment, capture_output=True, timeout=600, check=False
    )
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


@pytest.mark.parametrize("command", starting("make"))
def test_make_has_the_target(command):
    """A dry run: a real one makes an environment, and `make test` would run this test."""
    environment = {**os.environ, "MAKEFLAGS": "--dry-run"}
    done = subprocess.run(command, shell=True, cwd=ROOT, env=environment, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("command", starting("pip"))
def test_pip_is_asked_for_extras_that_exist(command):
    """test_packaging.py does the installing."""
    table = re.search(r"\[project.optional-dependencies\](.*?)\n\[", (ROOT / "pyproject.toml").read_text(), re.DOTALL)
    extras = {extra for listed in re.findall(r"\[(.*?)\]", command) for extra in listed.split(",")}
    assert command.startswith("pip install ")
    assert extras <= set(re.findall(r"^(\w+) =", table[1], re.MULTILINE))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    def is_there(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)) if not is_there(link)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in prose(PAGES[0])] == []


@each_page
def test_the_names_in_sentences_are_public(page):
    # `nn.LSTM` and the like are torch's, and a module's name may be a file's too.
    modules = {name.rpartition(".")[2]: importlib.import_module(name) for name in surface.MODULES}
    del modules["nn"], modules["functional"], modules["c2dropout"]
    uses = (re.match(r"(?:c2dropout\.)?(\w+)\.(?!(?:py|cuh|cc|h)$)(\w+)", span) for span in code_spans(page))
    named = [(use[1], use[2]) for use in uses if use and use[1] in modules and not use[2].endswith("_")]
    assert [pair for pair in named if pair[1] not in (*modules[pair[0]].__all__, *modules)] == []


def test_the_operator_table_is_current():
    code = "import json, operator_table; print(json.dumps(operator_table.pages()))"
    made = json.loads(run_python("-c", code, cwd=ROOT / "docs").stdout)
    assert made == {page.name: page.read_text() for page in OPERATOR_PAGES}, "run docs/operator_table.py"
    assert [name for name in made if f"](operators/{name})" not in prose(ROOT / "docs" / "operators.md")] == []

"""The examples, and the code in the README and docs, run."""

import re

import pytest

from tests.support import ROOT, python_blocks, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name)
@pytest.mark.usefixtures("scratch_registry")
def test_code_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for number, block in enumerate(python_blocks(page)):
        (path := tmp_path / f"block{number}.py").write_text(block)  # TorchScript reads a function's source.
        exec(compile(block, str(path), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_operator_table_is_current():
    made = run_python("-c", "import operator_table; print(operator_table.page(), end='')", cwd=ROOT / "docs").stdout
    assert made == (ROOT / "docs" / "operators.md").read_text(), "run docs/operator_table.py"

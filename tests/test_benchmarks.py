"""The benchmarks compare like with like, and the performance page shows what the data files hold."""

import csv
import functools
import shutil
from unittest import mock

import pytest
import torch

from benchmarks import attention, forms, report, results, sizes, tax
from benchmarks.timing import OURS, Comparison, Options, race
from c2dropout.kernels import plans
from tests.acceleration.support import accelerated
from tests.support import ROOT, run_python

FORMS = forms.UNFUSED | forms.FUSED


def test_the_page_is_current(tmp_path):
    (page := tmp_path / "docs" / "performance.md").parent.mkdir()
    readme = shutil.copy(ROOT / "README.md", tmp_path / "README.md")
    shutil.copy(report.PAGE, page)
    shutil.copy(report.nets_page(report.PAGE), report.nets_page(page))
    run_python("-m", "benchmarks", "--only", "publish", "--page", str(page), cwd=ROOT)
    assert page.read_text() == report.PAGE.read_text(), "run python -m benchmarks --only publish"
    assert report.nets_page(page).read_text() == report.nets_page(report.PAGE).read_text()
    assert readme.read_text() == (ROOT / "README.md").read_text()
    drawn, kept = ({chart.name for chart in (each.parent / "charts").iterdir()} for each in (page, report.PAGE))
    assert drawn == kept == {f"{name}.png" for name in report.TABLES}


def test_a_measurement_reaches_its_file_and_the_page(tmp_path, monkeypatch):
    measured = [Comparison("dropout, 2^13", {OURS: 2, "torch": 5}), Comparison("saved", {OURS: 0, "torch": 1}, "KiB")]
    monkeypatch.setattr(sizes, "run", lambda options: measured)
    results.measure("sizes", "cpu", None, tmp_path / "new")
    machine = results.describe_machine(torch.device("cpu"))
    assert list(csv.reader((tmp_path / "new" / "sizes-cpu.csv").read_text().splitlines()))[1:] == [
        ["dropout, 2^13", "torch", "2.5", "2", "5", "us", machine],
        ["saved", "torch", "", "0", "1", "KiB", machine],
    ]
    report.publish(tmp_path / "new", page := tmp_path / "page.md")
    assert "| Work | CPU, 2^13 |\n| --- | --: |\n| dropout | 2.50x |\n\n" in page.read_text()
    assert machine in page.read_text()


def test_the_tax_is_over_the_step_without_dropout(tmp_path, monkeypatch):
    case = tax.Case(functools.partial(tax.bert, num_hidden_layers=1, hidden_size=48, intermediate_size=8), (2, 64))
    pytest.importorskip("transformers")
    with mock.patch.object(tax, "CASES", {"cpu": {"tiny": case}}), accelerated() as handle:
        monkeypatch.setattr(
            tax, "race", lambda steps, turn: {who: step() or 3 + len(who) for who, step in steps.items()}
        )
        results.measure("tax", "cpu", None, tmp_path)
    assert handle.report()["taken"] == {"dropout": 6, "scaled_dot_product_attention": 2}
    report.publish(tmp_path, page := tmp_path / "page.md")
    assert f"| CPU: tiny | {8 / 13:.2f}x | {12 / 13:.2f}x |  |  |" in page.read_text()


def test_measuring_needs_no_matplotlib():
    run_python("-c", "import sys; sys.modules['matplotlib'] = None; import benchmarks.__main__", cwd=ROOT)


@pytest.mark.parametrize("name", FORMS)
def test_both_sides_of_a_form_compute_the_same_gradients(name, monkeypatch):
    monkeypatch.setattr(forms, "P", 0.0)
    x = torch.randn(2, 3, 4, 8, dtype=torch.float64)
    ours, theirs = forms.steps(dict(zip((OURS, "torch"), FORMS[name], strict=True)), x).values()
    torch.testing.assert_close(ours(), theirs())


@pytest.mark.parametrize("case", attention.CASES["cpu"][4:7], ids=str)
def test_attentions_entrants_compute_the_same_gradients(case):
    step = attention.step(case, torch.device("cpu"))
    torch.testing.assert_close(step(attention.ours, 1e-12), step(attention.theirs, 0.0), rtol=1e-4, atol=1e-4)


def test_every_call_with_a_new_shape_is_planned(monkeypatch):
    counts = []

    def counting(entrants, **options):
        plans.runner.plans.clear()
        calls = []
        times = race({OURS: lambda: calls.append(entrants[OURS]())}, **options)
        counts.append((len(calls), len(plans.runner.plans)))
        return times

    monkeypatch.setattr(sizes, "TURNS", 2)
    monkeypatch.setattr(sizes, "race", counting)
    monkeypatch.setattr(sizes, "OTHER", {"cpu": {}})
    works = [each.work for each in sizes.run(Options(torch.device("cpu"), None))]
    found = [count for work, count in zip(works, counts, strict=True) if "new shape" in work]
    assert len(found) == 2 and all(planned >= calls for calls, planned in found)

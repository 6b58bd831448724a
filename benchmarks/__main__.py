"""Runs the benchmarks, prints their tables, and puts them and their charts into docs/performance.md."""

import argparse
import itertools
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import report, suites
from benchmarks.suites import SUITES
from benchmarks.timing import Comparison


def _publish(sections: dict[str, Any], page: Path) -> None:
    for name, found in sections.items():
        report.publish(name, found["machine"], [Comparison(**row) for row in found["rows"]], page)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suite", action="append", choices=SUITES, help="default: all; may be repeated")
    parser.add_argument("--device", action="append", choices=["cpu", "cuda"], help="default: all that there are")
    parser.add_argument("--caffe2-python", metavar="PATH", help="a Python with the original Caffe2, to time that too")
    parser.add_argument("--page", type=Path, default=Path(__file__).parent.parent / "docs" / "performance.md")
    parser.add_argument("--save", type=Path, metavar="JSON", help="write the figures here instead of into the page")
    parser.add_argument("--load", type=Path, metavar="JSON", help="publish saved figures instead of measuring")
    given = parser.parse_args()
    present = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    if not set(given.device or ()) <= set(present):
        parser.error("torch finds no CUDA device")

    if given.load:
        _publish(json.loads(given.load.read_text()), given.page)
        return
    saved: dict[str, Any] = {}
    for kind, suite in itertools.product(given.device or present, given.suite or SUITES):
        # A process of its own, so that no suite inherits another's heap or compiled code.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            sections = process.submit(suites.measure, suite, kind, given.caffe2_python).result()
        if given.save:  # Either way at once, so that an interrupted run keeps the suites that it finished.
            saved |= sections
            given.save.write_text(json.dumps(saved))
        else:
            _publish(sections, given.page)


if __name__ == "__main__":
    main()

"""Runs the benchmarks, prints their tables, and puts them and their charts into docs/performance.md."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

import torch

from benchmarks import (
    convnets,
    functional,
    fused,
    models,
    operators,
    recurrent,
    report,
    scaling,
    shards,
    sizes,
    training,
)
from benchmarks.timing import Comparison, Options

SUITES = {
    module.__name__.split(".")[1]: module.run
    for module in (functional, sizes, fused, shards, models, operators, training, scaling, convnets, recurrent)
}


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

    sections: dict[str, Any] = json.loads(given.load.read_text()) if given.load else {}
    for kind in () if given.load else given.device or present:
        device = torch.device("cuda", 0) if kind == "cuda" else torch.device("cpu")
        for suite in given.suite or SUITES:
            if comparisons := list(SUITES[suite](Options(device, given.caffe2_python))):
                machine = report.describe_machine(device)
                print(f"\n{suite} on {machine}\n{report.table(comparisons)}", flush=True)
                sections[f"{suite}-{kind}"] = {"machine": machine, "rows": [*map(dataclasses.asdict, comparisons)]}
    if given.save:
        given.save.write_text(json.dumps(sections))
        return
    for name, section in sections.items():
        report.publish(name, section["machine"], [Comparison(**row) for row in section["rows"]], given.page)


if __name__ == "__main__":
    main()

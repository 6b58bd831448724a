"""Measures, writes the results as CSV files, and rewrites the tables and charts of docs/performance.md from them."""

import argparse
import itertools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks import report, results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suite", action="append", choices=results.SUITES, help="default: all; may be repeated")
    parser.add_argument("--device", action="append", choices=["cpu", "cuda"], help="default: all that there are")
    parser.add_argument("--caffe2-python", metavar="PATH", help="a Python with the original Caffe2, to time that too")
    parser.add_argument("--results", type=Path, default=results.FOLDER, metavar="FOLDER", help="for the CSV files")
    parser.add_argument("--page", type=Path, default=report.PAGE, help="default: docs/performance.md; NAME-nets.md too")
    parser.add_argument("--only", choices=["measure", "publish"], help="only publishing needs matplotlib")
    given = parser.parse_args()
    present = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    if not set(given.device or ()) <= set(present):
        parser.error("torch finds no CUDA device")

    for device, suite in itertools.product(given.device or present, given.suite or results.SUITES):
        if given.only != "publish" and (device == "cpu" or suite not in results.CPU_ONLY):
            start = time.perf_counter()
            # A process of its own, so that no suite inherits another's heap or compiled code.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                process.submit(results.measure, suite, device, given.caffe2_python, given.results).result()
            print(f"{suite} on {device} took {time.perf_counter() - start:.0f} s\n", flush=True)
    if given.only != "measure":
        report.publish(given.results, given.page)


if __name__ == "__main__":
    main()

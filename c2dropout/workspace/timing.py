"""Times a created net, and each of its operators."""

import collections
import time
from collections.abc import Callable

import torch

from c2dropout.core.runtime.executor import with_inner_operators
from c2dropout.core.runtime.graphed_net import GraphedNet
from c2dropout.workspace.nets import NetLike, created_net


def BenchmarkNet(name: NetLike, warmup_runs: int, main_runs: int, run_individual: bool) -> list[float]:
    """Prints and returns the mean milliseconds of a run, and then those of each operator.

    The operators' figures are 0 without `run_individual`, which takes another `main_runs` runs.
    """
    net = created_net(name)
    if warmup_runs < 0 or main_runs < 1:
        raise ValueError(f"BenchmarkNet needs warmup_runs >= 0 and main_runs >= 1, got {warmup_runs} and {main_runs}")
    if run_individual and isinstance(net, GraphedNet):
        raise ValueError("BenchmarkNet cannot time the operators of a CUDA graph; create the net without cuda_graph")
    gpus = {op.device for op in with_inner_operators(net.operators) if op.device.type == "cuda"}

    def milliseconds(work: Callable[[], None], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            work()
        for gpu in gpus:
            torch.cuda.synchronize(gpu)
        return 1000 * (time.perf_counter() - start)

    milliseconds(net.run, warmup_runs)
    whole, parts = milliseconds(net.run, main_runs) / main_runs, [0.0] * len(net.operators)
    print(f'Net "{net.name}": {whole:.4g} ms a run')
    if run_individual:
        by_type: dict[str, float] = collections.defaultdict(float)
        for _ in range(main_runs):
            for position, op in enumerate(net.operators):
                parts[position] += (share := milliseconds(op.run, 1) / main_runs)
                by_type[op.definition.type] += share
        for kind, total in sorted(by_type.items(), key=lambda item: -item[1]):
            print(f"{total:>12.4g} ms  {kind}")
    return [whole, *parts]

"""Training steps of small and recurrent nets with a dropout ratio of 0.3, over widths, batches and sequence lengths.

caffe2_nets.py has the nets. A Caffe2 GRU applies its reset gate before its last product, and so has two products in
each time step, where torch's has one. Torch has no attention decoder.
"""

import functools
from collections.abc import Iterator

import torch
from torch import nn

from benchmarks import original
from benchmarks.timing import OURS, Comparison, Options, Work, race
from c2dropout import workspace

RATIO = 0.3
# A kind, a width, a batch, and for a recurrent net its steps.
Case = tuple[str, int, int] | tuple[str, int, int, int]
CASES: dict[str, list[Case]] = {
    "cpu": [
        *(("MLP", *sizes) for sizes in ((16, 1), (64, 16), (256, 1), (256, 64), (64, 1024), (1024, 128))),
        *(("GRU", *sizes) for sizes in ((16, 1, 5), (128, 16, 35), (650, 20, 35), (512, 1, 1), (64, 256, 100))),
        *(("LSTM", *sizes) for sizes in ((16, 1, 5), (100, 1, 25), (650, 20, 35), (256, 128, 10))),
        *(("RNN", *sizes) for sizes in ((32, 4, 200), (512, 32, 35))),
        *(("Attention", *sizes) for sizes in ((16, 1, 10), (128, 16, 30), (512, 32, 30), (64, 64, 60))),
    ],
    "cuda": [
        *(("MLP", *sizes) for sizes in ((256, 64), (4096, 1024))),
        *((kind, *sizes) for kind in ("GRU", "LSTM") for sizes in ((128, 4, 100), (650, 20, 35), (1024, 128, 50))),
        ("RNN", 512, 32, 35),
    ],
}


def _torch_step(device: torch.device, kind: str, width: int, batch: int, steps: int = 0) -> Work:
    if kind == "MLP":
        layers = [each for _ in range(4) for each in (nn.Linear(width, width), nn.ReLU(), nn.Dropout(RATIO))]
        model = nn.Sequential(*layers).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        rows, labels = torch.randn(batch, width, device=device), torch.randint(width, [batch], device=device)

        def step() -> None:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(rows), labels).backward()
            optimizer.step()

        return step
    stack = getattr(nn, kind)(width, width, 2, dropout=RATIO, device=device)
    x = torch.randn(steps, batch, width, device=device, requires_grad=True)
    return lambda: torch.autograd.grad(stack(x)[0].square().sum(), [x, *stack.parameters()])


def _repeated(work: Work, count: int) -> None:
    for _ in range(count):
        work()


def run(options: Options) -> Iterator[Comparison]:
    device = options.device
    for kind, *sizes in CASES[device.type]:
        workspace.ResetWorkspace()
        width, batch, *steps = sizes
        name = f"{kind} {width}, batch {batch}" + "".join(f", {each} step{'s' * (each > 1)}" for each in steps)
        peers = {} if kind == "Attention" else {"torch": _torch_step(device, kind, *sizes)}
        count = 20 if width * batch * max(steps, default=1) < 2**13 else 1
        for mode, settings in {
            "": {},
            **({", cuda_graph": {"cuda_graph": True}} if device.type == "cuda" else {}),
        }.items():
            here = {OURS: original.ours("sized", device, kind, *sizes, **settings), **peers}
            with original.entrants("sized", options, kind, *sizes, steps=count) as caffe2:
                times = race({who: functools.partial(_repeated, work, count) for who, work in here.items()} | caffe2)
            yield Comparison(name + mode, {who: time / count for who, time in times.items()})

"""Training steps of whole PyTorch models, forward and backward, with our dropout and with torch's."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

import c2dropout
from benchmarks.timing import OURS, Comparison, Options, Within, Work, accelerated, race


def _step(model: torch.nn.Module, x: Tensor) -> None:
    model.zero_grad()
    result = model(x)
    (result if isinstance(result, Tensor) else result[0]).float().square().mean().backward()


def _with_and_without(model: torch.nn.Module, x: Tensor) -> dict[str, Work]:
    step = functools.partial(_step, model, x)
    return {OURS: Within(accelerated, step), "torch": step}


class Block(torch.nn.Module):
    """A transformer block. Unless its attention is fused, the attention weights go through `dropout` too."""

    def __init__(self, dropout: torch.nn.Module, fused_attention: bool, width: int = 1024, heads: int = 16) -> None:
        super().__init__()
        self.dropout, self.fused_attention, self.heads = dropout, fused_attention, heads
        self.qkv, self.mix = torch.nn.Linear(width, 3 * width), torch.nn.Linear(width, width)
        self.up, self.down = torch.nn.Linear(width, 4 * width), torch.nn.Linear(4 * width, width)
        self.first_norm, self.second_norm = torch.nn.LayerNorm(width), torch.nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.fused_attention:
            attended = torch.nn.functional.scaled_dot_product_attention(q, k, v)
        else:
            attended = self.dropout((q @ k.mT * q.shape[-1] ** -0.5).softmax(-1)) @ v
        x = self.first_norm(x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2))))
        hidden = self.dropout(torch.nn.functional.gelu(self.up(x)))
        return self.second_norm(x + self.dropout(self.down(hidden)))  # type: ignore[no-any-return]


def _compiled_blocks(device: torch.device) -> Iterator[Comparison]:
    for batch, fused_attention in [(128, True), (128, False), (32, True)]:
        x = torch.randn(batch, 512, 1024, dtype=torch.bfloat16, device=device, requires_grad=True)
        entrants: dict[str, Work] = {}
        for name, dropout in [(OURS, c2dropout.nn.Dropout(0.1)), ("torch", torch.nn.Dropout(0.1))]:
            block = Block(dropout, fused_attention).to(device, torch.bfloat16)
            block.compile(fullgraph=True, dynamic=False)
            entrants[name] = functools.partial(_step, block, x)
        name = f"Compiled block, {batch} x 512 x 1024, bfloat16, {'fused' if fused_attention else 'plain'} attention"
        yield Comparison(name, race(entrants, turn=0.05))
    yield Comparison("The same, the GPU's time alone", race(entrants, gpu_clock=True))


def run(options: Options) -> Iterator[Comparison]:
    if options.device.type == "cuda":
        yield from _compiled_blocks(options.device)
        return
    layer = torch.nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True)
    times = race(_with_and_without(torch.nn.TransformerEncoder(layer, 4), torch.randn(8, 256, 256)))
    yield Comparison("nn.TransformerEncoder, 4 layers, accelerate()", times)

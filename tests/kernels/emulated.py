"""A back end whose kernels run in runner.cc, which may be built for another architecture."""

import itertools
import struct

import torch
from torch import Tensor

from c2dropout.kernels import _native, packing, rule_for
from c2dropout.kernels.checks import DTYPES
from c2dropout.kernels.jobs import ACTIVATIONS, FusedJob, real_type, save_key

FLAT, STRIDED, FUSED, NORM, CELL = range(5)
PARTS = 3
"""How many separate column sums to make."""


def _word(field):
    if isinstance(field, float):
        return struct.pack("<d", field)
    return struct.pack("<Q", field.data_ptr() if isinstance(field, Tensor) else (field or 0) % 2**64)


def _flat(x, y, dtype, size, rule, key, bits, runs):
    leaps = torch.tensor(runs.leaps, dtype=torch.int64) if runs.leaps else None
    source = (False, 0, 0) if key is None else (True, key.seed, key.offset // 4)
    return DTYPES.index(dtype), x, y, size, *rule, bits, *source, runs.start, leaps, len(runs.leaps)


def _fused(job):
    ratio, key, bits, runs = job.masking
    save_key(key, job.saved_key)
    narrow, wide = (job.target, job.source) if job.backward else (job.source, job.target)
    rule = rule_for(0.0 if key is None and bits is None else ratio)
    mask = _flat(job.source, job.target, wide.dtype, wide.numel(), rule, key, bits, runs)
    options = DTYPES.index(narrow.dtype), job.backward, ACTIVATIONS.index(job.activation)
    return *mask, *options, job.second, job.bias, job.saved_bits, job.width


class EmulatedBackend:
    shortcut = None

    def __init__(self, name, process):
        self.name, self._process = name, process

    def call(self, kind, fields, others=()):
        """The runner gets the memory of the tensors among `fields` and `others`, and its changes are copied back."""
        storages = [each.untyped_storage() for each in (*fields, *others) if isinstance(each, Tensor)]
        regions = {each.data_ptr(): torch.empty(0, dtype=torch.uint8).set_(each).numpy() for each in storages}
        request = [_word(len(regions))]
        for address, memory in regions.items():
            request += [_word(address), _word(len(memory)), memory.tobytes()]
        self._process.stdin.write(b"".join([*request, *map(_word, (kind, torch.get_num_threads(), *fields))]))
        self._process.stdin.flush()
        for memory in regions.values():
            assert self._process.stdout.readinto(memory) == len(memory), f"the runner ended: {self._process.wait()}"

    def run(self, x, y, rule, key, bits, runs):
        self.call(FLAT, _flat(x, y, x.dtype, x.numel(), rule, key, bits, runs))

    def run_strided(self, x, y, layout, rule, key, bits, runs):
        bits = packing.empty_bits(layout.mask_size, x.device) if bits is None else bits
        if key is not None:
            self.call(FLAT, _flat(None, None, x.dtype, layout.mask_size, rule, key, bits, runs))
        steps = layout.pieces(_native.PIECE_WIDTH, _native.PIECE_HEIGHT)
        axes = len(steps), *itertools.chain(layout.along, layout.across, *steps)
        self.call(STRIDED, (DTYPES.index(x.dtype), x, y, x.numel(), *rule, bits, len(bits), *axes))

    def run_fused(self, job):
        sums = torch.zeros(PARTS, job.width, dtype=real_type(job.source.dtype)) if job.sums else None
        self.call(FUSED, (*_fused(job), sums, PARTS * job.sums))
        return sums

    def run_norm(self, job):
        width, backward = job.weight.numel(), job.residual_grad is not None
        parameters = [None if each is None else each.to(job.statistics.dtype) for each in (job.weight, job.bias)]
        if backward:
            dropout = FusedJob(True, job.residual_grad, job.target, job.masking, None, None, None, 1)
            tensors, sums = (job.source, job.extra, job.residual_grad), job.statistics.new_zeros(PARTS, 2, width)
        else:
            dropout = FusedJob(False, job.source, job.total, job.masking, None, None, job.extra, 1)
            tensors, sums = (job.target, None, None), None
        fields = job.total, *tensors, *parameters, job.statistics, width, job.centred, float(job.eps)
        self.call(NORM, (*_fused(dropout), *fields, sums, PARTS * backward))
        return sums

"""The kernels of each kind of device, and the choice between them. jobs.py says what each must be able to do."""

import functools

import torch

from c2dropout._warnings import warn_once
from c2dropout.kernels.backends import cpu, cuda
from c2dropout.kernels.backends.jobs import Backend
from c2dropout.kernels.backends.portable import PortableBackend
from c2dropout.kernels.plans import Plan


@functools.cache
def backend_for(device: torch.device) -> Backend:
    if device.type == "cpu":
        return cpu.backend()
    reason = f"c2dropout has no kernel for {device.type} devices"
    if device.type == "cuda":
        try:
            return cuda.CudaBackend(device.index)
        except cuda.UnavailableError as error:
            reason = str(error)
    warn_once(f"{reason}; dropout on {device} gives the same results from plain torch operators, far more slowly")
    return PortableBackend()


def backend_of(plan: Plan) -> Backend:
    return plan.backend or backend_for(plan.device)

"""One rank under torchrun. Its argument is the kind of device."""

import datetime
import sys
import warnings

import torch.distributed as dist

from c2dropout import PerformanceWarning, _warnings
from tests.meshes import attention_checks, dtensor_checks, training_checks

CHECKS = [*dtensor_checks.CHECKS, *attention_checks.CHECKS, *training_checks.CHECKS]

if __name__ == "__main__":
    warnings.simplefilter("ignore", PerformanceWarning)
    dist.init_process_group("nccl" if sys.argv[1] == "cuda" else "gloo", timeout=datetime.timedelta(seconds=120))
    for check in CHECKS:
        _warnings.warn_once.cache_clear()
        check(sys.argv[1])
        sys.stdout.write(f"{check.__name__} passed\n")
    dist.barrier()
    dist.destroy_process_group()

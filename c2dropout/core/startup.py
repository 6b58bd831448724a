"""Caffe2's start-up flags."""

from collections.abc import Iterable

import torch

_THREAD_FLAGS = ("--caffe2_omp_num_threads", "--caffe2_mkl_num_threads")


def GlobalInit(args: Iterable[str]) -> bool:
    """Sets torch's thread count from Caffe2's two flags for it. Its other flags tune logs and allocators it lacks."""
    for argument in args:
        flag, _, value = argument.partition("=")
        if flag in _THREAD_FLAGS:
            if not value.isdecimal():
                raise ValueError(f"GlobalInit: write {flag}=N, with N a number of threads, got {argument!r}")
            if int(value):
                torch.set_num_threads(int(value))
    return True

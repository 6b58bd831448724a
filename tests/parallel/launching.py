"""Runs a function in several real processes, which find each other through a file and talk over loopback."""

import atexit
import multiprocessing
import os
import pickle
import socket
import time
import traceback
from typing import NamedTuple

import torch

from c2dropout import core, workspace

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
PATIENCE = 120


class Rank(NamedTuple):
    index: int
    count: int
    folder: str

    def rendezvous(self, run="run"):
        """As a Caffe2 script makes it."""
        workspace.RunOperatorOnce(
            core.CreateOperator("FileStoreHandlerCreate", [], ["store"], path=self.folder, prefix=run)
        )
        return dict(kv_handler="store", shard_id=self.index, num_shards=self.count, engine="GLOO", interface=LOOPBACK)

    def join(self):
        """As a PyTorch script does it. Parallelize then needs no rendezvous."""
        os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
        address = f"file://{self.folder}/default_store"
        torch.distributed.init_process_group("gloo", address, rank=self.index, world_size=self.count)
        torch.distributed.all_reduce(torch.zeros(1))


class Failure(NamedTuple):
    trace: str


def _main(function, rank, arguments, path):
    torch.set_num_threads(1)
    try:
        result = function(rank, *arguments)
    except Exception:
        result = Failure(traceback.format_exc())
    path.with_suffix(".part").write_bytes(pickle.dumps(result))
    path.with_suffix(".part").rename(path)
    atexit._run_exitfuncs()  # A forked child skips them, and a script would not.


def launch(function, count, folder, *arguments, lost=(), method="forkserver"):
    """Each rank's result. Those in `lost` are expected to die or hang, and give None."""
    context = multiprocessing.get_context(method)
    # Each process would otherwise take seconds to import torch.
    context.set_forkserver_preload(["c2dropout.operators", "tests.parallel.models", __name__])
    folder.mkdir(exist_ok=True)
    paths = [folder / f"result{index}" for index in range(count)]
    processes = [
        context.Process(target=_main, args=(function, Rank(index, count, str(folder)), arguments, path))
        for index, path in enumerate(paths)
    ]
    deadline = time.monotonic() + PATIENCE
    try:
        for process in processes:
            process.start()
        for index, process in enumerate(processes):
            if index not in lost:
                process.join(max(0, deadline - time.monotonic()))
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()
    results = [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]
    for path in paths:
        path.unlink(missing_ok=True)
    traces = [result.trace for result in results if isinstance(result, Failure)]
    assert not traces, "\n".join(traces)
    assert [index for index, result in enumerate(results) if result is None] == list(lost)
    assert [index for index, process in enumerate(processes) if process.exitcode] == list(lost)
    return results

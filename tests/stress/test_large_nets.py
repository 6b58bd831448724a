"""The work of a net grows in step with its size. This counts calls, and the large_nets benchmark takes the time."""

import gc
import itertools
import sys

import numpy as np
import pytest

from benchmarks import large_nets
from c2dropout import core, workspace
from c2dropout.core.runtime.collector import collector_paused
from tests.stress.support import in_child


def calls_in(work, size):
    workspace.ResetWorkspace()
    counter = itertools.count()
    try:
        sys.setprofile(lambda *_: next(counter))
        work(size)
    finally:
        sys.setprofile(None)
    return next(counter)


def assert_linear(work):
    work(10)
    small, large = (calls_in(work, size) for size in (40, 400))
    assert 4 * small < large <= 10.5 * small


@pytest.mark.parametrize("shape", large_nets.BUILDERS)
def test_ten_times_the_operators_take_ten_times_the_calls(shape):
    assert_linear(lambda size: large_nets.build_and_run(large_nets.BUILDERS[shape], size))


def test_so_does_sharing_ten_times_the_blobs_with_torch():
    def exchange(size):
        for number in range(size):
            workspace.FeedBlob(str(number), np.ones(1))
        for number, tensor in enumerate([workspace.fetch_tensor(str(number)) for number in range(size)]):
            workspace.feed_tensor(f"copy{number}", tensor)

    assert_linear(exchange)


def test_a_chain_may_be_deeper_than_pythons_stack():
    large_nets.build_and_run(large_nets.one_name, depth := 2 * sys.getrecursionlimit())
    kept = np.all(workspace.FetchBlobs(f"mask{layer}" for layer in range(depth)), axis=0)
    np.testing.assert_allclose(workspace.FetchBlob("x_grad"), kept / (1 - 1e-4) ** depth, rtol=1e-3)
    assert gc.isenabled()


def test_made_up_names_follow_scopes_and_edits():
    net = core.Net("names")
    first, second = net.Relu("x"), net.Relu("x")
    with core.NameScope("a"):
        assert net.Relu("x") == "a/" + first
    assert (second, net.NextName("Relu"), net.NextName("Relu")) == (first + "_2", first + "_3", first + "_3")
    del net.Proto().op[0]
    assert [net.Relu("x"), net.Relu("x")] == [first, first + "_3"]

    held = net.Proto()
    for _ in range(2):
        del held.external_output[:]
        net.AddExternalOutput(first, first)
        net.AddExternalOutput(first)
        assert held.external_output == [first]


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_pause_leaves_the_collector_as_it_found_it():
    def paused_while_off():
        with collector_paused():
            pass
        return gc.isenabled()

    with collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
    assert gc.isenabled() and not in_child(paused_while_off)

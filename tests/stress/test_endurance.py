"""Nothing piles up from step to step. The endurance benchmark takes the same steps 100,000 times."""

import functools
import gc
import pkgutil
import sys
import weakref

import pytest
import torch

import c2dropout
from benchmarks.endurance import Steps
from c2dropout import core, workspace
from c2dropout.core.runtime import collector
from c2dropout.kernels import plans
from tests.rnn.stacks import Stack
from tests.stress.support import dropout_net

STEPS = 400
FORMS = ["plain", "transposed", "axes", "shard", "fused", "norm"]
ONE_FOR_EACH_DEVICE = {
    "backend_for",
    "backend",
    "is_usable",
    "_Handle",
    "load",
    "_nvrtc",
    "_headers",
    *("headers", "_code", "constant", "layout_of"),  # One for each name in the headers.
    *("install", "_install", "shortcut"),
    "bare_apply",  # One for each of our Functions.
    "_scratch",
}


@functools.cache
def caches():
    for module in pkgutil.walk_packages(c2dropout.__path__, "c2dropout."):
        if module.name.split(".")[1] in ("kernels", "functional", "core", "operators", "workspace"):
            __import__(module.name)
    kind = type(caches)
    return [each for each in gc.get_objects() if type(each) is kind and each.__module__.startswith("c2dropout")]


def test_every_cache_has_a_limit_or_a_few_possible_keys():
    assert len(caches()) > len(ONE_FOR_EACH_DEVICE)
    assert {each.__name__ for each in caches() if each.cache_info().maxsize is None} <= ONE_FOR_EACH_DEVICE


def left_after(step, *watched):
    for _ in range(STEPS):
        step()
    for each in caches():
        if each.cache_info().maxsize is not None:
            each.cache_clear()
    plans.runner.plans.clear()
    gc.collect()
    # Python's cache of attribute lookups keeps up to 4096 of the names that C code makes on each call.
    (sys._clear_internal_caches if sys.version_info >= (3, 13) else sys._clear_type_cache)()
    constants = (None, True, False) if sys.version_info < (3, 12) else ()  # Later ones' counts mean nothing.
    references = sum(map(sys.getrefcount, (*constants, torch.float32, c2dropout.Key, *watched)))
    return sys.getallocatedblocks(), references, torch.cuda.memory_stats().get("allocation.all.current", 0)


def assert_leaves_nothing(step, *watched):
    for before, after in zip(left_after(step, *watched), left_after(step, *watched), strict=True):
        assert after - before < 0.75 * STEPS


@pytest.mark.parametrize("kind", [*FORMS, "DEFAULT", "CUDNN", "new"])
def test_steps_leave_nothing_outside_the_limited_caches(device, kind):
    steps = Steps(torch.device(device))
    step = {**steps.functions, **steps.nets, "new": lambda: steps.create("CUDNN")}[kind]
    assert_leaves_nothing(step, torch.Tensor)


@pytest.fixture
def no_collector():
    with collector.collector_paused():
        yield


def recurrent_net(unroll):
    stack = Stack(unroll=unroll, lengths=False)
    workspace.RunNetOnce(stack.model.param_init_net)
    workspace.FeedBlob("x", torch.ones(3, 2, stack.width))
    for state in stack.initial:
        workspace.FeedBlob(state, torch.ones(1, 2, stack.width))
    return stack.net


@pytest.mark.parametrize("kind", ["DEFAULT", "CUDNN", "LAYERWISE", "STEPWISE", "unrolled"])
def test_memory_is_freed_at_once_and_not_by_the_collector(device, no_collector, kind):
    if kind in ("DEFAULT", "CUDNN"):
        net = dropout_net(device, engine=kind)
    else:
        net = recurrent_net(3 if kind == "unrolled" else None)
        for op in net.Proto().op:
            op.engine = kind if op.type.startswith("RecurrentNetwork") else op.engine
    workspace.RunNetOnce(net)
    workspace.CreateNet(net, overwrite=True)
    workspace.RunNet(net)

    first = weakref.ref(workspace.nets.created_net(net).randomness)  # It holds cuDNN's state.
    workspace.CreateNet(net, overwrite=True)
    assert first() is None
    blobs = [weakref.ref(blob) for blob in workspace.spaces.current().blobs.values()]
    workspace.ResetWorkspace()
    assert [blob().name for blob in blobs if blob() is not None] == []


def test_an_engine_need_not_allow_weak_references(scratch_registry):
    class Slotted:
        __slots__ = ("op",)

        def __init__(self, op):
            self.op = op

        def __call__(self):
            self.op.outputs[0].set(torch.ones(1))

    core.register_operator("Slotted", inputs=0, outputs=1)(Slotted)
    workspace.RunOperatorOnce(core.CreateOperator("Slotted", [], "one"))
    assert workspace.FetchBlob("one") == 1


def test_a_function_that_is_used_again_keeps_its_token():
    class Unhashable(list):
        def __call__(self, inputs, outputs):
            self.append(len(inputs))

    first, second = Unhashable(), Unhashable()
    made = [
        core.CreatePythonOperator(each, [], []) for each in (first, second, first, second.__call__, second.__call__)
    ]
    assert made[0] == made[2] != made[1] and made[3] == made[4]
    workspace.RunOperatorsOnce(made[:3])
    assert (first, second) == ([0, 0], [0])


def held_bytes():
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.layout is torch.strided]
    return sum({x.untyped_storage()._cdata: x.untyped_storage().nbytes() for x in tensors}.values()), len(tensors)


@pytest.mark.parametrize("way", ["LAYERWISE", "STEPWISE"])
def test_memory_stays_flat_over_thousands_of_shapes(device, way):
    def after(shapes):
        for steps, batch in (*shapes, (2, 3), (2, 3)):
            stack.feed(steps, batch)
            workspace.RunNet(stack.net)
        gc.collect()
        return held_bytes()

    stack = Stack(width=2, layers=1, cell="gru", state_dropout_ratio=0.5).create(way)
    before = after([(1, 1)])
    assert after((steps, batch) for batch in range(1, 501) for steps in range(1, 5)) == before
    assert len(plans.runner.plans) <= plans.MOST_PLANS

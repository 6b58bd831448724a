"""Plans and BenchmarkNet. recorded/script_cases.py compares the order of their runs with the original's."""

import time

import numpy as np
import pytest

from c2dropout import core, workspace
from c2dropout.proto import caffe2_pb2
from tests.support import option_for


def counting():
    net = core.Net("counting")
    net.Iter([], "count", device_option=option_for("cpu"))
    return net


def test_a_net_may_read_what_an_earlier_step_loaded(tmp_path):
    file = {"db": str(tmp_path / "db"), "db_type": "minidb", "absolute_path": True}
    workspace.FeedBlob("x", np.array([1.0]))
    workspace.RunOperatorOnce(core.CreateOperator("Save", "x", [], **file))
    workspace.ResetWorkspace()
    load, double = core.Net("load"), core.Net("double")
    load.Load([], [], load_all=True, **file)
    double.Scale("x", "x", scale=2.0)
    plan = core.Plan(core.ExecutionStep("load", load))
    plan.AddStep(core.ExecutionStep("double", double, 3))
    for form in (plan, plan.Proto(), plan.Proto().SerializeToString()):
        assert workspace.RunPlan(form)
        assert workspace.FetchBlob("x") == 8


def test_masks_go_on_from_one_step_to_the_next(device):
    net = core.Net("dropping")
    net.Dropout("x", ["y", "mask"], is_test=0, random_seed=1)
    workspace.FeedBlob("x", np.ones(200, np.float32))
    workspace.CreateNet(net)
    workspace.RunNet(net, 3)
    expected = workspace.FetchBlob("mask")
    plan = core.Plan("plan")
    for count in (1, 2):
        plan.AddStep(core.execution_step("step", net, count))
    workspace.CreateNet(net, overwrite=True)
    workspace.RunPlan(plan)
    assert np.array_equal(workspace.FetchBlob("mask"), expected)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"concurrent_substeps": True}, "concurrent_substeps is not supported"),
        ({"substep": [{"run_every_ms": 5}]}, "run_every_ms is not supported"),
        ({"network": ["nett"]}, "not in the plan; did you mean net"),
        ({"network": ["net"], "substep": [{}]}, "nets or substeps, not both"),
        ({"num_iter": -1}, "must not be negative"),
        ({"num_iter": 1, "should_stop_blob": "stop"}, "num_iter or should_stop_blob, not both"),
    ],
)
def test_a_bad_step_is_refused_before_anything_runs(fields, message):
    (net := counting().Proto()).name = "net"
    with pytest.raises(ValueError, match=message):
        workspace.RunPlan(caffe2_pb2.PlanDef(network=[net], execution_step=[{"network": ["net"]}, fields]))
    assert workspace.Blobs() == []


def edit_after_adding():
    core.Plan(step := core.ExecutionStep("step", counting()))
    step.SetIter(2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: core.ExecutionStep("step", counting().Proto()), "runs core.Net objects"),
        (lambda: core.Plan("plan").AddStep(counting()), "expected an ExecutionStep, got Net"),
        (lambda: core.execution_step("step", counting(), only_once=True), "only_once is not supported"),
        (lambda: core.execution_step("step", counting(), iterations=2), "no argument iterations"),
        (edit_after_adding, "would not see the change"),
        (lambda: workspace.RunPlan(counting()), "expected a PlanDef, got Net"),
        (lambda: workspace.RunPlan(caffe2_pb2.PlanDef(network=[{}, {}])), "two nets with one name"),
        (lambda: workspace.RunPlan(core.execution_step("s", counting(), should_stop_blob="count")), "one bool"),
        (lambda: workspace.RunPlan(core.execution_step("s", counting(), should_stop_blob="no")), "not in the work"),
        (lambda: workspace.BenchmarkNet("absent", 0, 1, False), "call CreateNet first"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        mistake()


def test_a_benchmark_gives_milliseconds_for_each_operator(device, capsys):
    net = core.Net("timed")
    net.ConstantFill([], "x", shape=[3])
    net.Python(lambda inputs, outputs: time.sleep(0.01))([], [])
    workspace.CreateNet(net)
    whole, fill, sleep = workspace.BenchmarkNet(net, 1, 2, True)
    assert 10 <= min(whole, sleep) < 5000
    assert fill > 0
    assert "ms  Python" in capsys.readouterr().out
    for counts in ((-1, 1), (0, 0)):
        with pytest.raises(ValueError, match="needs warmup_runs >= 0 and main_runs >= 1"):
            workspace.BenchmarkNet(net, *counts, False)


@pytest.mark.cuda
def test_a_cuda_graph_is_timed_only_as_a_whole():
    net = core.Net("graphed")
    with core.DeviceScope(option_for("cuda")):
        net.Relu("x", "y")
        workspace.FeedBlob("x", np.ones(3, np.float32))
    workspace.CreateNet(net, cuda_graph=True)
    assert workspace.BenchmarkNet(net, 3, 2, False)[0] > 0
    with pytest.raises(ValueError, match="cannot time the operators of a CUDA graph"):
        workspace.BenchmarkNet(net, 0, 1, True)

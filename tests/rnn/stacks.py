"""A stack of DropoutCells, for the tests of how recurrent nets run."""

from functools import partial

import numpy as np

from c2dropout import core, gru_cell, model_helper, rnn_cell, workspace

CELLS = {
    "lstm": rnn_cell.LSTMCell,
    "gru": gru_cell.GRUCell,
    "linear_gru": partial(gru_cell.GRUCell, linear_before_reset=True),
    "tanh": partial(rnn_cell.BasicRNNCell, activation="tanh"),
    "relu": partial(rnn_cell.BasicRNNCell, activation="relu"),
}


class Stack:
    def __init__(
        self,
        width=4,
        layers=2,
        ratio=0.5,
        use_cudnn=False,
        lengths=True,
        residual=None,
        unroll=None,
        forward_only=False,
        drop_states=False,
        memory_optimization=False,
        every_output=False,
        cell="lstm",
        **dropout,
    ):
        """`cell` is one of CELLS, or one for each layer."""
        kinds = [cell] * layers if isinstance(cell, str) else cell[:layers]
        self.width, self.model = width, model_helper.ModelHelper(name="stack")
        self.net = self.model.net
        cells = [
            rnn_cell.DropoutCell(
                CELLS[kinds[i]](
                    width, width, 0.5, memory_optimization, drop_states, name=f"lstm{i}", forward_only=forward_only
                ),
                ratio,
                use_cudnn,
                is_test=False,
                name=f"drop{i}",
                forward_only=forward_only,
                **dropout,
            )
            for i in range(layers)
        ]
        cell = rnn_cell.MultiRNNCell(cells, residual, name="stack", forward_only=forward_only)
        self.initial = [
            core.BlobReference(f"{kind}{i}") for i in range(layers) for kind in ("hc" if kinds[i] == "lstm" else "h")
        ]
        runner = rnn_cell.UnrolledCell(cell, unroll) if unroll else cell
        lengths = core.BlobReference("lengths") if lengths else None
        self.output, self.states = runner.apply_over_sequence(
            self.model, core.BlobReference("x"), lengths, self.initial
        )
        self.gradients = {}
        if not forward_only:
            targets = [self.output, *(self.states if every_output else [])]
            squares = [self.net.Sqr(target).SumElements() for target in targets]
            self.gradients = self.model.AddGradientOperators([self.net.Sum(squares, "loss")])
        for net in (self.net, self.model.param_init_net):
            net.set_rand_seed(7, sequence_seed=False)

    def create(self, engine=None, dtype=np.float32, **options):
        for op in self.net.Proto().op:
            if engine and op.type.startswith("RecurrentNetwork"):
                op.engine = engine
        workspace.RunNetOnce(self.model.param_init_net)
        for param in self.model.params:
            workspace.FeedBlob(param, workspace.FetchBlob(param).astype(dtype) + dtype(0.01))
        workspace.CreateNet(self.net, True, ["x", "lengths", *self.initial], **options)
        return self

    def feed(self, steps, batch, dtype=np.float32, seed=0, state_shape=None):
        random = np.random.default_rng(seed)
        workspace.FeedBlob("x", random.normal(size=(steps, batch, self.width)).astype(dtype))
        workspace.FeedBlob("lengths", np.r_[steps, random.integers(steps + 1, size=batch - 1)].astype(np.int32))
        for blob in self.initial:
            workspace.FeedBlob(blob, random.normal(size=state_shape or (1, batch, self.width)).astype(dtype))
        return self

    def run(self):
        """The output, the states and the gradients."""
        workspace.RunNet(self.net)
        wanted = [self.gradients[blob] for blob in ("x", *self.initial, *self.model.params) if self.gradients]
        return workspace.FetchBlobs([self.output, *self.states, *wanted])

    def engines(self, kind):
        return {use.engine for use in workspace.engines_used(self.net) if use.operator.startswith(kind)}


def assert_all_close(first, second, tolerance=1e-9):
    for a, b in zip(first, second, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)

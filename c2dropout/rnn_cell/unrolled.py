"""A fixed number of steps, written out as ordinary operators."""

from collections.abc import Iterable, Sequence

from c2dropout import core
from c2dropout.core import BlobReference
from c2dropout.core.building.references import BlobLike, Blobs, as_list, full_name
from c2dropout.initializers import Initializer
from c2dropout.model_helper import ModelHelper, Tags
from c2dropout.proto import caffe2_pb2
from c2dropout.rnn_cell.base import RNNCell, States, WrapperCell, check_size, resolved, resolved_or_none


class UnrolledStep(ModelHelper):
    """The model as a cell sees it during unrolling. Each step has its own name scope, but all share the parameters."""

    def __init__(self, model: ModelHelper) -> None:
        super().__init__(f"{model.name}_step", model.init_params, param_model=model, arg_scope=model.arg_scope)
        self.net = model.net
        # The variational masks that the first step draws. Each later step takes them in the same order.
        self.masks: list[BlobReference] = []
        self.unused_masks: list[BlobReference] = []
        self._model = model
        self._outer_scope = core.CurrentNameScope()
        self._step_scope = self._outer_scope

    def start_step(self) -> None:
        """Takes the current name scope as the step's."""
        self._step_scope = core.CurrentNameScope()
        self.unused_masks = list(self.masks)

    def without_step(self, blob: BlobLike) -> BlobReference:
        name = full_name(blob)
        if name.startswith(self._step_scope):
            name = self._outer_scope + name.removeprefix(self._step_scope)
        return BlobReference(name)

    def create_param(
        self, param_name: BlobLike, shape: Sequence[int] | int, initializer: Initializer, tags: Tags = None
    ) -> BlobReference:
        return self._model.create_param(self.without_step(param_name), shape, initializer, tags)


class UnrolledCell(WrapperCell):
    """Applies `cell` to sequences of exactly `T` steps, with no RecurrentNetwork. The parameters are the same."""

    def __init__(self, cell: RNNCell, T: int) -> None:
        super().__init__(cell)
        self.T = check_size(self, "T", T)

    @property
    def cell(self) -> RNNCell:
        return self._inner

    def apply_over_sequence(
        self,
        model: ModelHelper,
        inputs: BlobLike,
        seq_lengths: BlobLike | None = None,
        initial_states: Blobs | None = None,
        outputs_with_grads: Iterable[int] | None = None,
    ) -> tuple[BlobReference, States]:
        """As RNNCell's, but the initial states must be given, each of shape [1, batch, width]."""
        if initial_states is None:
            raise ValueError("UnrolledCell needs initial_states, each of shape [1, batch, width]")
        states: States = self._checked_states(initial_states, "initial states")
        lengths = resolved_or_none(seq_lengths)
        sequence = self.prepare_input(model, inputs)
        rows = model.net.Split(sequence, [f"{sequence!s}_timestep_{t}" for t in range(self.T)], axis=0)

        step, history = UnrolledStep(model), []
        host = core.DeviceOption(caffe2_pb2.CPU)
        for t, row in enumerate(as_list(rows)):
            with core.NameScope(f"timestep_{t}"):
                step.start_step()
                timestep = model.param_init_net.ConstantFill(
                    [], "timestep", value=t, shape=[1], dtype=caffe2_pb2.TensorProto.INT32, device_option=host
                )
                states = self._step(step, resolved(row), lengths, states, timestep)
            history.append(states)

        results = []
        for values in zip(*history, strict=True):
            whole = step.without_step(values[-1]) + "_concat"
            results += [model.net.Concat(values, [whole, whole + "_info"], axis=0)[0], values[-1]]
        return self._prepare_output_sequence(model, results), tuple(results)

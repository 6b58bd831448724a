"""ModelHelper: a net, the net that initialises it, and the list of its parameters."""

import collections
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from c2dropout import core
from c2dropout.core import BlobReference, GradientSlice
from c2dropout.core.autodiff.backward import GradientMap
from c2dropout.core.building.references import BlobLike, Blobs, full_name
from c2dropout.core.errors import suggestion
from c2dropout.core.passes.extraction import ExtractPredictorNet
from c2dropout.core.runtime.executor import device_option_of
from c2dropout.initializers import Initializer
from c2dropout.parameter_info import ParameterInfo, ParameterTags, chosen_optimizer, parameter_name
from c2dropout.proto import caffe2_pb2

__all__ = ["ExtractPredictorNet", "ModelHelper"]

_FROM_INIT_NET = "/param_init_net"

Tags = str | Iterable[str] | None


class ModelHelper:
    """Holds a model: its `net`, the `param_init_net` that fills its parameters, and the list of those in `params`.

    Run `param_init_net` once, and then `net` for each step. `model.Relu(...)` is short for `model.net.Relu(...)`.

    Args:
        init_params: If false, helpers add no fills, and expect their parameters to be in the workspace.
        allow_not_known_ops: Has no effect. Caffe2 uses it to refuse some operators as methods of the model.
        skip_sparse_optim: If true, optimizers skip the parameters that have sparse gradients.
        param_model: A model whose parameter lists and init net this one shares.
        arg_scope: Default arguments for every brew helper, over `order="NCHW"` and `use_cudnn=True`.
    """

    def __init__(
        self,
        name: str | None = None,
        init_params: bool = True,
        allow_not_known_ops: bool = True,
        skip_sparse_optim: bool = False,
        param_model: "ModelHelper | None" = None,
        arg_scope: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = name or "model"
        self.net = core.Net(self.name)
        self.init_params = init_params
        self.allow_not_known_ops = allow_not_known_ops
        self.skip_sparse_optim = skip_sparse_optim
        self.gradient_ops_added = False
        self.grad_map: GradientMap = {}
        self.weights: list[BlobReference] = []
        self.biases: list[BlobReference] = []
        self.param_init_net: core.Net = param_model.param_init_net if param_model else core.Net(f"{self.name}_init")
        self.params: list[BlobReference] = param_model.params if param_model else []
        self.param_to_grad: GradientMap = param_model.param_to_grad if param_model else {}
        self._computed_params: list[BlobReference] = param_model._computed_params if param_model else []
        self._parameters_info: dict[BlobLike, ParameterInfo] = param_model._parameters_info if param_model else {}
        self._arg_scope = {"order": "NCHW", "use_cudnn": True, "cudnn_exhaustive_search": False, **(arg_scope or {})}

    @property
    def arg_scope(self) -> dict[str, Any]:
        return self._arg_scope

    def get_name(self) -> str:
        """The name that the model was given. Its net's may have a number after it."""
        return self.name

    def Proto(self) -> caffe2_pb2.NetDef:
        """The NetDef of `net`. It is not a copy, so edits change the net."""
        return self.net.Proto()

    def InitProto(self) -> caffe2_pb2.NetDef:
        """The NetDef of `param_init_net`. It is not a copy, so edits change the net."""
        return self.param_init_net.Proto()

    def RunAllOnGPU(self, gpu_id: int = 0, use_cudnn: bool = False) -> None:
        """Calls `Net.RunAllOnGPU` on both nets."""
        for net in (self.param_init_net, self.net):
            net.RunAllOnGPU(gpu_id, use_cudnn)

    def GetCompleteNet(self) -> core.Net:
        """A new net with the operators of `param_init_net`, and then those of `net`."""
        whole, steps = self.param_init_net.Clone(f"{self.name}_complete_net"), self.Proto()
        first = len(whole.Proto().op)
        for op in whole.Proto().op:
            op.debug_info += _FROM_INIT_NET
        whole.AppendNet(self.net)
        if steps.HasField("device_option"):  # The new net has the init net's device and seed.
            for op in whole.Proto().op[first:]:
                op.device_option.CopyFrom(device_option_of(op, steps))
        if self.Proto().HasField("type"):
            whole.Proto().type = self.Proto().type
        return whole

    def ConstructInitTrainNetfromNet(self, net: core.Net) -> None:
        """Splits a net from `GetCompleteNet`, and makes the parts this model's `param_init_net` and `net`."""

        def part(suffix: str, is_init: bool) -> core.Net:
            chosen = [i for i, op in enumerate(net.Proto().op) if op.debug_info.endswith(_FROM_INIT_NET) == is_init]
            return net.Clone(f"{net}/generated_{suffix}", op_id_mask=chosen, update_external_list=True)

        self.param_init_net, self.net = part("param_init_net", True), part("net", False)

    def CreateDB(self, blob_out: BlobLike, db: str | os.PathLike[str], db_type: str, **kwargs: Any) -> Any:
        """Makes a reader in `param_init_net`, so that it keeps its place from one run of `net` to the next."""
        return self.param_init_net.CreateDB([], blob_out, db=os.fspath(db), db_type=db_type, **kwargs)

    def TensorProtosDBInput(
        self,
        unused_blob_in: Blobs | None,
        blob_out: Blobs,
        batch_size: int,
        db: str | os.PathLike[str] = "",
        db_type: str = "",
        **kwargs: Any,
    ) -> Any:
        """Reads a batch at each run, through the new reader `dbreader_<db>`.

        `num_shards` and `shard_id` go to the reader, and other keywords to the operator.
        """
        if unused_blob_in:
            raise ValueError("TensorProtosDBInput makes its own reader; give yours to model.net.TensorProtosDBInput")
        if not db or not db_type:
            raise TypeError("TensorProtosDBInput needs db and db_type")
        shards = {name: kwargs.pop(name) for name in ("num_shards", "shard_id") if name in kwargs}
        reader = ModelHelper.CreateDB(self, f"dbreader_{os.fspath(db)}", db, db_type, **shards)
        return self.net.TensorProtosDBInput(reader, blob_out, batch_size=batch_size, **kwargs)

    def __getattr__(self, operator_type: str) -> Any:
        if operator_type.startswith("_") or not core.IsOperator(operator_type):
            hint = "" if operator_type.startswith("_") else suggestion(operator_type, dir(self))
            raise AttributeError(f"{operator_type} is not a registered operator or a method of ModelHelper{hint}")
        return getattr(self.net, operator_type)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *core.registry.operator_types()]

    def create_param(
        self, param_name: BlobLike, shape: Sequence[int] | int, initializer: Initializer, tags: Tags = None
    ) -> BlobReference:
        """Adds a parameter that `initializer` fills, and returns its blob. `tags` are from ParameterTags.

        Asking again for the same name returns the first parameter, or raises ValueError if the shape differs.
        """
        shape = list(getattr(shape, "ints", ())) if hasattr(shape, "ints") else shape  # A fill's Argument message.
        name, shape = parameter_name(param_name), shape if isinstance(shape, Iterable) else [shape]
        if (info := self._parameters_info.get(name)) is not None:
            if info.shape is not None and list(info.shape) != list(shape):
                raise ValueError(f'parameter "{name}" has shape {list(info.shape)} already, so not {list(shape)}')
            return info.blob
        info = self._parameters_info[BlobReference(name)] = initializer.create_param(
            BlobReference(name), self.param_init_net, shape
        )
        self.AddParameter(info.blob, tags)
        return info.blob

    def AddParameter(self, param: BlobLike, tags: Tags = None) -> None:
        """Makes an existing blob a parameter."""
        blob = param if isinstance(param, BlobReference) else BlobReference(full_name(param), self.param_init_net)
        chosen = {tags} if isinstance(tags, str) else set(tags or ())
        info = self._parameters_info.setdefault(blob, ParameterInfo(None, blob))
        info.optimizer = info.optimizer or chosen_optimizer(chosen)
        (self._computed_params if ParameterTags.COMPUTED_PARAM in chosen else self.params).append(blob)
        for tag, blobs in ((ParameterTags.WEIGHT, self.weights), (ParameterTags.BIAS, self.biases)):
            if tag in chosen:
                blobs.append(blob)

    def get_param_info(self, param: BlobLike) -> ParameterInfo | None:
        """What is known of a parameter, or None if the blob is not one."""
        return self._parameters_info.get(param)

    def GetParams(self, namescope: str | None = None, top_scope: bool = False) -> list[BlobReference]:
        """The trained parameters within `namescope`, by default the current one. `top_scope` has no effect."""
        return _within(self.params, namescope)

    def GetComputedParams(self, namescope: str | None = None) -> list[BlobReference]:
        """As `GetParams`, for those that operators update, such as running statistics."""
        return _within(self._computed_params, namescope)

    def GetAllParams(self, namescope: str | None = None) -> list[BlobReference]:
        """As `GetParams`, with the computed ones after the trained ones."""
        return self.GetParams(namescope) + self.GetComputedParams(namescope)

    def GetDevices(self) -> list[int]:
        """The numbers of the devices on which data_parallel_model has built this model."""
        if "_devices" not in vars(self):
            raise ValueError(f'model "{self.name}" is not data-parallel; build it with Parallelize first')
        return list(vars(self)["_devices"])

    def _Validate(self) -> list[str]:
        return sorted(name for name, count in collections.Counter(map(str, self.params)).items() if count > 1)

    def Validate(self) -> None:
        """Raises ValueError if a parameter is listed twice, and so would be updated twice."""
        if repeated := self._Validate():
            raise ValueError(f'model "{self.name}" lists these parameters more than once: {", ".join(repeated)}')

    def AddGradientOperators(self, *args: Any, **kwargs: Any) -> GradientMap:
        """Calls `Net.AddGradientOperators`, and fills in `param_to_grad`. A second call raises RuntimeError."""
        if self.gradient_ops_added:
            raise RuntimeError(f'model "{self.name}" has its gradient operators already')
        self.Validate()
        self.grad_map = self.net.AddGradientOperators(*args, **kwargs)
        self.gradient_ops_added = True
        self.param_to_grad = self.get_param_to_grad(self.params)
        for param, grad in self.param_to_grad.items():
            self._parameters_info.setdefault(param, ParameterInfo(None, BlobReference(param))).grad = grad
        return self.grad_map

    def get_param_to_grad(self, params: Iterable[BlobReference]) -> GradientMap:
        """The gradient of each of these parameters that has one."""
        if not self.gradient_ops_added:
            raise RuntimeError(f'model "{self.name}" has no gradients yet; call AddGradientOperators first')
        return {param: self.grad_map[param] for param in params if param in self.grad_map}

    def GetOptimizationParamInfo(self, params: Iterable[BlobReference] | None = None) -> list[ParameterInfo]:
        """The parameters that an optimizer should update, each with its gradient."""
        found = self.get_param_to_grad(params or ())
        chosen = []
        for param, grad in (found if params else self.param_to_grad).items():
            if not (self.skip_sparse_optim and isinstance(grad, GradientSlice)):
                chosen.append(self._parameters_info.setdefault(param, ParameterInfo(None, BlobReference(param))))
                chosen[-1].grad = grad
        return chosen


def _within(blobs: Iterable[BlobReference], namescope: str | None) -> list[BlobReference]:
    prefix = core.CurrentNameScope() if namescope is None else namescope and namescope.removesuffix("/") + "/"
    return [blob for blob in blobs if str(blob).startswith(prefix)]

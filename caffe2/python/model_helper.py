"""ModelHelper: a net, the net that initializes its parameters, and the list of those."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from caffe2.python import scope
from caffe2.python._nets import Net
from caffe2.python._references import BlobReference, as_list, require_operator
from caffe2.python.modeling.parameter_info import ParameterInfo, ParameterTags
from caffe2.python.modeling.parameter_sharing import parameter_sharing_context
from recaffe.proto import DeviceOption, NetDef, OperatorDef, RecaffeError

__all__ = ["ExtractPredictorNet", "ModelHelper"]

# In a complete net, this ends the debug_info of the operators that came from the init net.
_INIT_MARK = "/param_init_net"


class ModelHelper:
    """Operator types are methods here too, and add to `net`. It shares `param_model`'s parameters."""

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
        self.net = Net(self.name)
        shared = param_model
        self.param_init_net: Net = shared.param_init_net if shared else Net(f"{self.name}_init")
        self.params: list[BlobReference] = shared.params if shared else []
        self.param_to_grad: dict[BlobReference, Any] = shared.param_to_grad if shared else {}
        self._computed_params: list[BlobReference] = shared._computed_params if shared else []
        self._parameters_info: dict[Any, ParameterInfo] = shared._parameters_info if shared else {}
        self.weights: list[BlobReference] = []
        self.biases: list[BlobReference] = []
        self.init_params, self.gradient_ops_added = init_params, False
        self.allow_not_known_ops, self.skip_sparse_optim = allow_not_known_ops, skip_sparse_optim
        self._arg_scope = {"order": "NCHW", "use_cudnn": True, "cudnn_exhaustive_search": False}
        self._arg_scope.update(arg_scope or {})

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        require_operator(op_type, self)
        return self.net.__getattr__(op_type)

    @property
    def arg_scope(self) -> dict[str, Any]:
        """Arguments for every `brew` layer."""
        return self._arg_scope

    def get_name(self) -> str:
        return self.name

    def Proto(self) -> NetDef:
        return self.net.Proto()

    def InitProto(self) -> NetDef:
        return self.param_init_net.Proto()

    def RunAllOnGPU(self, *args: Any, **kwargs: Any) -> None:
        self.param_init_net.RunAllOnGPU(*args, **kwargs)
        self.net.RunAllOnGPU(*args, **kwargs)

    def create_param(
        self, param_name: str | BlobReference, shape: Sequence[int], initializer: Any, tags: Any = None
    ) -> BlobReference:
        """A new parameter, or the one that already has this name."""
        if not isinstance(param_name, BlobReference):
            param_name = BlobReference(parameter_sharing_context.get_parameter_name(param_name))
        if info := self._parameters_info.get(param_name):
            assert list(info.shape or ()) == list(shape), f"{info} has shape {info.shape}, not {shape}"
            return info.blob
        name = BlobReference(param_name, self.param_init_net)
        info = initializer.create_param(param_name=name, init_net=self.param_init_net, shape=shape)
        self._parameters_info[name] = info
        self.AddParameter(info.blob, tags)
        return BlobReference(info.blob, self.param_init_net)

    def AddParameter(self, param: BlobReference, tags: Any = None) -> None:
        assert isinstance(param, BlobReference), f"a parameter is a BlobReference, got {type(param).__name__}"
        tags = as_list(tags)
        (self._computed_params if ParameterTags.COMPUTED_PARAM in tags else self.params).append(param)
        if ParameterTags.WEIGHT in tags:
            self.weights.append(param)
        if ParameterTags.BIAS in tags:
            self.biases.append(param)

    def get_param_info(self, param: BlobReference) -> ParameterInfo | None:
        return self._parameters_info.get(param)

    def GetParams(self, namescope: str | None = None, top_scope: bool = False) -> list[BlobReference]:
        """The trained parameters in a name scope, by default the current one."""
        return _in_scope(self.params, namescope)

    def GetComputedParams(self, namescope: str | None = None) -> list[BlobReference]:
        """Those that have no gradient, such as batch norm's running statistics."""
        return _in_scope(self._computed_params, namescope)

    def GetAllParams(self, namescope: str | None = None) -> list[BlobReference]:
        return self.GetParams(namescope) + self.GetComputedParams(namescope)

    def _Validate(self) -> list[str]:
        return sorted(str(param) for param, count in Counter(self.params).items() if count > 1)

    def Validate(self) -> None:
        assert not self._Validate(), f"these parameters are listed more than once: {self._Validate()}"

    def AddGradientOperators(self, *args: Any, **kwargs: Any) -> dict[BlobReference, Any]:
        if self.gradient_ops_added:
            raise RecaffeError(f"model {self.name!r} already has its gradient operators")
        self.Validate()
        self.grad_map = self.net.AddGradientOperators(*args, **kwargs)
        self.gradient_ops_added = True
        self.param_to_grad = self.get_param_to_grad(self.params)
        for param, info in self._parameters_info.items():
            info.grad = self.param_to_grad.get(param)
        return self.grad_map

    def get_param_to_grad(self, params: Iterable[Any]) -> dict[BlobReference, Any]:
        self._require_gradients()
        return {param: self.grad_map[param] for param in params if param in self.grad_map}

    def GetOptimizationParamInfo(self, params: Iterable[Any] | None = None) -> list[ParameterInfo]:
        """The parameters that have a gradient."""
        self._require_gradients()
        infos = []
        for param, grad in (self.get_param_to_grad(params) if params else self.param_to_grad).items():
            if isinstance(grad, tuple) and self.skip_sparse_optim:
                continue
            infos.append(self._parameters_info.get(param) or ParameterInfo(None, BlobReference(param)))
            infos[-1].grad = grad
        return infos

    def _require_gradients(self) -> None:
        if not self.gradient_ops_added:
            raise RecaffeError(f"model {self.name!r} has no gradients yet; call AddGradientOperators first")

    def CreateDB(self, blob_out: Any, db: str, db_type: str, **kwargs: Any) -> Any:
        return self.param_init_net.CreateDB([], blob_out, db=db, db_type=db_type, **kwargs)

    def TensorProtosDBInput(
        self, unused_blob_in: Any, blob_out: Any, batch_size: int, db: str, db_type: str, **kwargs: Any
    ) -> Any:
        reader = self.CreateDB(f"dbreader_{db}", db, db_type)
        return self.net.TensorProtosDBInput(reader, blob_out, batch_size=batch_size, **kwargs)

    def GetCompleteNet(self) -> Net:
        """One net that initializes the parameters and then runs the model."""
        complete = self.param_init_net.Clone(f"{self.name}_complete_net")
        for op in complete.Proto().op:
            op.debug_info += _INIT_MARK
        complete.AppendNet(self.net)
        if self.Proto().HasField("type"):
            complete.Proto().type = self.Proto().type
        return complete

    def ConstructInitTrainNetfromNet(self, net: Net) -> None:
        """Take `net` and `param_init_net` back from a complete net."""
        marked = [op.debug_info.endswith(_INIT_MARK) for op in net.Proto().op]

        def part(name: str, wanted: bool) -> Net:
            chosen = [index for index, mark in enumerate(marked) if mark == wanted]
            return net.Clone(f"{net.Name()}/{name}", op_id_mask=chosen, update_external_list=True)

        self.param_init_net, self.net = part("generated_param_init_net", True), part("generated_net", False)


def _in_scope(params: Iterable[BlobReference], namescope: str | None) -> list[BlobReference]:
    prefix = scope.CurrentNameScope() if namescope is None else scope.as_prefix(namescope)
    return [param for param in params if str(param).startswith(prefix)]


def ExtractPredictorNet(
    net_proto: NetDef,
    input_blobs: Iterable[Any],
    output_blobs: Iterable[Any],
    device: DeviceOption | None = None,
    renames: Mapping[Any, Any] | None = None,
    disabled_inputs: Iterable[Any] | None = None,
) -> tuple[Net, list[str]]:
    """The part of a net between some inputs and outputs, and the names of the parameters that it reads."""
    inputs, outputs = list(map(str, input_blobs)), list(map(str, output_blobs))
    names = {str(old): str(new) for old, new in (renames or {}).items()}
    chosen = _between(net_proto.op, inputs, outputs, set(map(str, disabled_inputs or ())))
    predict = Net(NetDef(name=f"{net_proto.name}_predict", device_option=net_proto.device_option))
    for op in chosen:
        if any(argument.name == "is_test" and not argument.i for argument in op.arg):
            raise RecaffeError(f"{op.type} has is_test=0; extract from a model that was built for testing")
        copy = OperatorDef.FromString(op.SerializeToString())
        for side in (copy.input, copy.output):
            side[:] = [names.get(name, name) for name in side]
        if device is not None:
            copy.device_option.CopyFrom(device)
        predict.AddExternalInput(*(name for name in copy.input if not predict.BlobIsDefined(name)))
        predict.extend_ops([copy])
    predict.AddExternalOutput(*(names.get(name, name) for name in outputs))
    fed = {names.get(name, name) for name in inputs}
    return predict, [name for name in predict.Proto().external_input if name not in fed]


def _between(
    operators: Sequence[OperatorDef], inputs: list[str], outputs: list[str], disabled: set[str]
) -> list[OperatorDef]:
    """Those that follow from the inputs, up to the last that writes an output."""
    writers = [index for index, op in enumerate(operators) if not set(op.output).isdisjoint(outputs)]
    if not writers:
        raise RecaffeError(f"no operator writes any of {outputs}")
    known, chosen = set(inputs) - disabled, []
    for op in operators[: writers[-1] + 1]:
        if op.type != "StopGradient" and not known.isdisjoint(op.input):
            known.update(op.output)
            chosen.append(op)
    return chosen

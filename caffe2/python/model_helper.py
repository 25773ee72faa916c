"""ModelHelper: a net, the net that initializes its parameters, and the list of those."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from caffe2.python import scope
from caffe2.python._nets import Net
from caffe2.python._references import BlobReference, as_list, require_operator
from caffe2.python._sub_nets import for_inference, rename_within
from caffe2.python.modeling.parameter_info import ParameterInfo, ParameterTags
from caffe2.python.modeling.parameter_sharing import parameter_sharing_context
from caffe2.python.optimizer_context import DEFAULT_OPTIM, OptimizerContext
from recaffe.proto import DeviceOption, NetDef, OperatorDef, RecaffeError
from recaffe.runtime.graph.parsing import read_first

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
        optimizers = OptimizerContext.current()
        for tag in filter(optimizers.has_optimizer, [DEFAULT_OPTIM, *as_list(tags)]):
            info.optimizer = optimizers.get_optimizer(tag)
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
    chosen = _between(net_proto, inputs, outputs, set(map(str, disabled_inputs or ())))
    external = {*net_proto.external_input, *read_first(chosen)}.difference(inputs)
    params = [name for op in chosen for name in op.input if name in external]
    written = {name for op in chosen for name in op.output}
    names = {str(old): str(new) for old, new in (renames or {}).items()}

    def renamed(blobs: Iterable[str]) -> list[str]:
        return [names.get(name, name) for name in blobs]

    predict = NetDef(
        name=f"{net_proto.name}_predict",
        op=chosen,
        device_option=net_proto.device_option,
        external_input=dict.fromkeys(renamed([*inputs, *params])),
        external_output=dict.fromkeys(
            renamed([*outputs, *filter(written.__contains__, net_proto.external_output)])
        ),
    )
    for op in predict.op:
        if any(argument.name == "is_test" and not argument.i for argument in op.arg):
            raise RecaffeError(f"{op.type} has is_test=0; extract from a model that was built for testing")
        op.input[:], op.output[:] = renamed(op.input), renamed(op.output)
        rename_within(op, names)
        for_inference(op, device)
    return Net(predict), renamed(dict.fromkeys(params))


def _between(net: NetDef, inputs: list[str], outputs: list[str], disabled: set[str]) -> list[OperatorDef]:
    """The operators that can run, from the first that reads an input to the last that writes an output."""
    readers = [k for k, op in enumerate(net.op) if not set(op.input).isdisjoint(inputs)]
    writers = [k for k, op in enumerate(net.op) if not set(op.output).isdisjoint(outputs)]
    if not writers:
        raise RecaffeError(f"no operator writes any of {outputs}")
    if not readers:
        raise RecaffeError(f"no operator reads any of {inputs}")
    # Scripts put a StopGradient on the data as they load it, so Caffe2 does not start at one.
    start = next((k for k in readers if net.op[k].type != "StopGradient"), readers[0])
    in_range = net.op[start : writers[-1] + 1]
    chosen, available = _runnable(in_range, {*(net.external_input or read_first(net.op)), *inputs} - disabled)
    if available.issuperset(outputs):
        return chosen
    # Here Caffe2 gives a net that cannot run. Undeclared weights and earlier operators may complete it.
    earlier = [op for op in net.op[: min(start, writers[-1] + 1)] if set(op.output).isdisjoint(inputs)]
    given = {*net.external_input, *read_first(net.op), *inputs} - disabled
    needed, wanted = _needed([*earlier, *in_range], outputs)
    if lacking := sorted(wanted - given):
        raise RecaffeError(f"computing {outputs} needs the blob {lacking[0]!r}; list it in input_blobs")
    return needed


def _runnable(operators: Iterable[OperatorDef], given: set[str]) -> tuple[list[OperatorDef], set[str]]:
    """Those whose inputs are all available in their turn, and the blobs that are available afterwards."""
    chosen, available = [], set(given)
    for op in operators:
        if available.issuperset(op.input):
            chosen.append(op)
            available.update(op.output)
    return chosen, available


def _needed(operators: Sequence[OperatorDef], outputs: list[str]) -> tuple[list[OperatorDef], set[str]]:
    """Those that the outputs depend on, and the blobs that have to be there before they run."""
    chosen, wanted = [], set(outputs)
    for op in reversed(operators):
        if not wanted.isdisjoint(op.output):
            chosen.append(op)
            wanted = wanted.difference(op.output).union(op.input)
    return chosen[::-1], wanted

"""ModelHelper: a net, the net that initializes its parameters, and the list of those."""

from collections.abc import Callable, Mapping
from typing import Any

from caffe2.python import scope
from caffe2.python.nets import Net
from caffe2.python.references import BlobReference, references, require_operator


class ModelHelper:
    """Operator types are methods here too, and add to `net`."""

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
        self.param_init_net: Net = param_model.param_init_net if param_model else Net(f"{self.name}_init")
        self.params: list[BlobReference] = param_model.params if param_model else []
        self.param_to_grad: dict[BlobReference, BlobReference] = (
            param_model.param_to_grad if param_model else {}
        )
        self.init_params = init_params
        self.allow_not_known_ops, self.skip_sparse_optim = allow_not_known_ops, skip_sparse_optim
        self.arg_scope = {
            "order": "NCHW",
            "use_cudnn": True,
            "cudnn_exhaustive_search": False,
            **(arg_scope or {}),
        }

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        require_operator(op_type, self)
        return self.net.__getattr__(op_type)

    def Proto(self) -> Any:
        return self.net.Proto()

    def InitProto(self) -> Any:
        return self.param_init_net.Proto()

    def filled_param(self, name: Any, shape: list[int], fill: str, **arguments: Any) -> BlobReference:
        """A new parameter, which the operator `fill` initializes if this model initializes any."""
        (param,) = references(name, self.param_init_net)
        if self.init_params:
            getattr(self.param_init_net, fill)([], param, shape=shape, **arguments)
        self.AddParameter(param)
        return param

    def AddParameter(self, param: BlobReference, tags: Any = None) -> None:
        self.params.append(param)

    def GetParams(self, namescope: str | None = None) -> list[BlobReference]:
        """The parameters in a name scope, by default the current one."""
        prefix = scope.CurrentNameScope() if namescope is None else namescope and namescope.rstrip("/") + "/"
        return [param for param in self.params if str(param).startswith(prefix)]

    def AddGradientOperators(self, *args: Any, **kwargs: Any) -> dict[BlobReference, BlobReference]:
        self.grad_map = self.net.AddGradientOperators(*args, **kwargs)
        self.param_to_grad |= {param: self.grad_map[param] for param in self.params if param in self.grad_map}
        return self.grad_map

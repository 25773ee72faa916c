"""The builder of NetDefs. Scripts know it as `core.Net`."""

import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from caffe2.python._gradient_registry import GradientSlice, differentiate, gradient_map
from caffe2.python._python_operators import token_for
from caffe2.python._records import WithRecords
from caffe2.python._references import (
    BlobReference,
    CreateOperator,
    ScopedName,
    as_list,
    references,
    require_operator,
)
from caffe2.python._rewiring import cut_out, reroute
from caffe2.python._ssa import get_ssa
from caffe2.python._sub_nets import rename_within, step_nets
from recaffe.operators import OPERATORS
from recaffe.proto import DeviceOption, NetDef, OperatorDef, RecaffeError, caffe2_pb2, make_argument
from recaffe.proto.tensors import plain_array
from recaffe.runtime.graph.writing import fill_for


def unique_name(stem: str, is_taken: Callable[[str], bool], pattern: str = "{}_{}", first: int = 1) -> str:
    candidates = itertools.chain([stem], (pattern.format(stem, number) for number in itertools.count(first)))
    return next(name for name in candidates if not is_taken(name))


def _declare_ends(net: NetDef) -> None:
    """Inputs are read before they are written. Outputs are written, and no operator reads what was."""
    reads = [version for inputs, _ in get_ssa(net)[0] for version in inputs]
    inner = {name for name, writes in reads if writes}
    net.external_input[:] = dict.fromkeys(name for name, writes in reads if not writes)
    net.external_output[:] = dict.fromkeys(name for op in net.op for name in op.output if name not in inner)


def _caller() -> str:
    """Where the script called into this package."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("caffe2."):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}:{frame.f_code.co_name}"


class Net(WithRecords):
    """A net under construction. Every operator type is a method: `net.Relu("x", "y")`."""

    _net_names_used: ClassVar[set[str]] = set()

    def __init__(self, name_or_proto: "str | NetDef | Net", inplace: bool = False) -> None:
        name_or_proto = name_or_proto.Proto() if isinstance(name_or_proto, Net) else name_or_proto
        given = name_or_proto if isinstance(name_or_proto, NetDef) else NetDef(name=name_or_proto)
        self._net = given if inplace else NetDef()
        self._net.CopyFrom(given)
        self._net.name = unique_name(given.name, self._net_names_used.__contains__)
        self._net_names_used.add(self._net.name)
        self._defined_names: set[str] | None = None
        self._sources: list[tuple[OperatorDef, str]] = []
        self._handed_out: set[str] = set()
        self._blob_numbers = itertools.count()
        self._attributes: dict[str, list[Any]] = defaultdict(list)

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        require_operator(op_type, self)
        return functools.partial(self._add_operator, op_type)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *OPERATORS})

    def __str__(self) -> str:
        return self.Name()

    def Name(self) -> str:
        return self._net.name

    def Proto(self) -> NetDef:
        """The NetDef itself, which the caller may edit."""
        self._defined_names = None
        return self._net

    @property
    def _defined(self) -> set[str]:
        if self._defined_names is None:
            self._defined_names = {
                *self._net.external_input,
                *(name for op in self._net.op for name in op.output),
            }
        return self._defined_names

    def _add_operator(self, op_type: str, inputs: Any, outputs: Any = None, **kwargs: Any) -> Any:
        """`outputs` is names, or how many to make up."""
        inputs = references(inputs)
        for blob in inputs:
            if not self.BlobIsDefined(blob):
                self.AddExternalInput(blob)
        if outputs is None or isinstance(outputs, int):
            numbers = [None] if outputs is None else range(outputs)
            outputs = [self.NextName(op_type, number) for number in numbers]
        op = CreateOperator(op_type, inputs, outputs, **kwargs)
        self.extend_ops([op])
        self._sources.append((self._net.op[-1], _caller()))
        made = tuple(BlobReference(name, self) for name in op.output)
        return made[0] if len(made) == 1 else made or None

    def extend_ops(self, new_ops: Iterable[OperatorDef]) -> None:
        for op in new_ops:
            self._net.op.append(op)
            self._defined.update(op.output)

    _ExtendOps = extend_ops  # scripts call it so

    def Python(
        self,
        f: Any,
        grad_f: Any = None,
        python_func_type: Any = None,
        pass_workspace: bool = False,
        grad_output_indices: Sequence[int] | None = None,
        grad_input_indices: Sequence[int] | None = None,
    ) -> Callable[..., Any]:
        """An operator that calls `f(inputs, outputs)`, used like any other: `net.Python(f)("x", "y")`.

        `grad_f` is given the inputs, the outputs and the gradients of the outputs in `grad_output_indices`,
        and writes the gradients of the inputs in `grad_input_indices`. By default both mean all.
        """
        return functools.partial(
            self._add_operator,
            "Python",
            token=token_for(f, grad_f, pass_workspace),
            grad_output_indices=grad_output_indices,
            grad_input_indices=grad_input_indices,
        )

    def Const(self, array: Any, blob_out: Any = None, dtype: Any = None) -> Any:
        """Add an operator that fills a blob with these values. Floats become float32, unless `dtype` says."""
        values = np.asarray(array, dtype)
        if dtype is None and values.dtype.kind == "f":
            values = values.astype(np.float32)
        fill = fill_for("", plain_array(values))
        return self._add_operator(fill.type, [], blob_out or 1, arg=fill.arg)

    def NextName(self, prefix: str | None = None, output_id: int | None = None) -> str:
        """A blob name, without the scope, that the net does not use yet."""
        if not prefix:
            return f"{self.Name()}_blob_{next(self._blob_numbers)}"
        suffix = "" if output_id is None else f":{output_id}"
        return (
            unique_name(
                f"{self.Name()}/{prefix}", lambda name: ScopedName(name + suffix) in self._defined, first=2
            )
            + suffix
        )

    def NextBlob(self, prefix: str = "unnamed") -> BlobReference:
        name = unique_name(
            prefix, lambda name: name in self._defined or name in self._handed_out, "{}_auto_{}", 0
        )
        self._handed_out.add(name)
        return BlobReference(name, self)

    def NextScopedBlob(self, prefix: str = "unnamed") -> BlobReference:
        return self.NextBlob(ScopedName(prefix))

    def BlobIsDefined(self, blob: Any) -> bool:
        return str(blob) in self._defined

    def UsesBlob(self, blob: Any) -> bool:
        return str(blob) in self._net.external_input or any(str(blob) in op.input for op in self._net.op)

    def UsedBlobNames(self) -> set[str]:
        return {
            *self._defined,
            *self._net.external_output,
            *(name for op in self._net.op for name in op.input),
        }

    def GetBlobRef(self, blob_name: Any) -> BlobReference:
        if not self.BlobIsDefined(blob_name):
            raise KeyError(f"net {self.Name()!r} does not define the blob {blob_name}")
        return BlobReference(blob_name, self)

    def AddExternalInput(self, *inputs: Any) -> Any:
        names = list(map(str, inputs))
        for name in names:
            is_new = name not in self._defined or name not in self._net.external_input
            assert is_new, f"Net already contains an input named {name}"
            self._net.external_input.append(name)
            self._defined.add(name)
        made = [BlobReference(name, self) for name in names]
        return made[0] if len(made) == 1 else made

    def AddExternalOutput(self, *outputs: Any) -> None:
        for output in outputs:
            assert self.BlobIsDefined(output), f"net {self.Name()!r} does not define the blob {output}"
            self._net.external_output.append(str(output))

    AddExternalInputs, AddExternalOutputs = AddExternalInput, AddExternalOutput

    def AddScopedExternalInputs(self, *inputs: str) -> list[BlobReference]:
        return as_list(self.AddExternalInput(*map(ScopedName, inputs)))

    def AddScopedExternalOutputs(self, *outputs: str) -> None:
        self.AddExternalOutput(*map(ScopedName, outputs))

    def is_external_input(self, blob: Any) -> bool:
        return str(blob) in self._net.external_input

    @property
    def external_inputs(self) -> list[BlobReference]:
        return [BlobReference(name, self) for name in self._net.external_input]

    @property
    def external_outputs(self) -> list[BlobReference]:
        return [BlobReference(name, self) for name in self._net.external_output]

    def AddArgument(self, arg_name: str, arg_value: Any) -> None:
        self._net.arg.append(make_argument(arg_name, arg_value))

    def add_attribute(self, name: str, obj: Any) -> None:
        self._attributes[name].append(obj)

    def get_attributes(self, name: str) -> list[Any]:
        return self._attributes.get(name, [])

    def AddGradientOperators(self, ys: Any, skip: int = 0) -> dict[BlobReference, BlobReference]:
        """Append the backward pass of the operators from `skip` on, and map each blob to its gradient.

        `ys` lists the blobs to differentiate, or maps each to its gradient.
        """
        result = differentiate(self._net.op[skip:], ys)
        for index, op in result.replaced.items():
            self._net.op[skip + index].CopyFrom(op)
        for index, save in sorted(result.saves, key=lambda save: -save[0]):
            self.insert_op_at_idx(save, skip + index)
        for op in result.operators:
            if self._net.external_input:  # a gradient that the caller feeds
                self.AddExternalInput(*{name: None for name in op.input if name not in self._defined})
            self.extend_ops([op])
        return gradient_map(result)

    def DeduplicateGradientSlices(self, g: GradientSlice, aggregator: str = "sum") -> GradientSlice:
        """A sparse gradient that names no row twice. Repeats are combined by their "sum" or "mean"."""
        if aggregator.lower() not in ("sum", "mean"):
            raise RecaffeError(f"the aggregator should be 'sum' or 'mean', got {aggregator!r}")
        rows, places = self.Unique([g.indices], 2)
        combine = getattr(self, f"UnsortedSegment{aggregator.capitalize()}")
        return GradientSlice(rows, combine([g.values, places], 1))

    def insert_op_at_idx(self, op: OperatorDef, op_idx: int) -> None:
        self.Proto().op.insert(op_idx, op)

    def AppendNet(self, net: "Net", device_option: DeviceOption | None = None) -> "Net":
        other, start = net.Proto(), len(self._net.op)
        self.AddExternalInput(*{name: None for name in other.external_input if name not in self._defined})
        self._net.external_output.extend(
            [name for name in other.external_output if name not in self._net.external_output]
        )
        self.extend_ops(other.op)
        if device_option is not None:
            for op in self._net.op[start:]:
                op.device_option.CopyFrom(device_option)
        return self

    def Clone(
        self,
        name: str,
        blob_remap: Mapping[Any, Any] | None = None,
        op_id_mask: Sequence[int] | None = None,
        remap_funcs: Mapping[str, Callable[..., None]] | None = None,
        keep_schema: bool = True,
        update_external_list: bool = False,
    ) -> "Net":
        """A copy, with blobs renamed and only the operators listed in `op_id_mask`.

        With `update_external_list`, its external inputs and outputs are worked out from those operators.
        """
        names, copy = {str(old): str(new) for old, new in (blob_remap or {}).items()}, NetDef()
        copy.CopyFrom(self._net)
        copy.name = name
        if op_id_mask is not None:
            del copy.op[:]
            copy.op.extend(self._net.op[index] for index in op_id_mask)
        for blobs in (
            copy.external_input,
            copy.external_output,
            *(side for op in copy.op for side in (op.input, op.output)),
        ):
            blobs[:] = [names.get(blob, blob) for blob in blobs]
        for op in copy.op:
            if remap_funcs and op.type in remap_funcs:
                remap_funcs[op.type](op, f"{name}/", names)
            else:
                rename_within(op, names)
        if update_external_list:
            _declare_ends(copy)
        clone = Net(copy, inplace=True)
        clone._attributes.update({key: list(values) for key, values in self._attributes.items()})
        if keep_schema:
            clone._take_records(self, names)
        return clone

    def ClonePartial(
        self,
        name: str,
        inputs: Any,
        outputs: Iterable[Any],
        remap_funcs: Mapping[str, Callable[..., None]] | None = None,
    ) -> tuple["Net", list[BlobReference]]:
        """The operators between some blobs and others, and its outputs. Its own blobs start with `name/`.

        `inputs` is a list, or else a dict or pairs that give each input a new name.
        """
        return cut_out(self, name, inputs, outputs, remap_funcs)

    def reroute_tensor(
        self, tensor: Any, new_producer: OperatorDef, can_modify: Iterable[OperatorDef] | None = None
    ) -> None:
        """Insert an operator after those that it reads from, and use its output in place of `tensor`.

        Only the later operators in `can_modify`, by default all, and the external outputs are changed.
        """
        reroute(self.Proto(), str(tensor), new_producer, can_modify)

    def PopulateProtoWithFileName(self) -> None:
        """Name each operator after the line that added it, which its errors then give."""
        for op, source in self._sources:
            op.name = source

    def LogInfo(self, *msg_or_blobs: Any) -> None:
        """Print these blobs and messages on each run."""
        for item in msg_or_blobs:
            self.Print(
                item if isinstance(item, BlobReference) else self.Const(str(item), self.NextName("log")), []
            )

    def _CheckLookupTables(self) -> None:
        """Scripts call this after editing a net. It fails if they did so behind the back of `Proto`."""
        cached, self._defined_names = self._defined, None
        assert cached == self._defined, f"the net was edited unseen, at {sorted(cached ^ self._defined)}"

    def _InvalidateLookupTables(self) -> None:
        self._defined_names = None

    def set_rand_seed(
        self, seed: int = 100, sequence_seed: bool = True, seed_on_op_def: bool = False
    ) -> None:
        """Seed every operator, each differently. Without `sequence_seed` all share the net's seed."""
        if sequence_seed:
            for index, op in enumerate(self._net.op):
                op.device_option.random_seed = (seed + index) % 2**32
        else:
            self._net.device_option.random_seed = seed

    def RunAllOnGPU(self, gpu_id: int = 0, use_cudnn: bool = False) -> None:
        for net in (self._net, *step_nets(self._net)):
            net.device_option.CopyFrom(DeviceOption(device_type=caffe2_pb2.PROTO_CUDA, device_id=gpu_id))
            for op in net.op if use_cudnn else ():
                op.engine = "CUDNN"

    def RunAllOnMKL(self) -> None:
        self._net.device_option.CopyFrom(DeviceOption(device_type=caffe2_pb2.PROTO_MKLDNN))

    def RunAllOnIDEEP(self) -> None:
        self._net.device_option.CopyFrom(DeviceOption(device_type=caffe2_pb2.PROTO_IDEEP))

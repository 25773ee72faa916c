"""Exporting a model as one database: its parameters, and a MetaNetDef that holds its nets."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from caffe2.proto.metanet_pb2 import MetaNetDef, ModelInfo
from caffe2.python import core, scope, workspace
from caffe2.python._handles import as_message
from caffe2.python.predictor import predictor_py_utils as utils
from caffe2.python.predictor._parameters import with_running_statistics
from caffe2.python.predictor_constants import predictor_constants as names
from recaffe.proto import DeviceOption, NetDef, WorkspaceError, make_argument
from recaffe.proto.files import FilePath, parse_binary
from recaffe.runtime.file_access import require_no_files
from recaffe.runtime.graph.parsing import Parser
from recaffe.runtime.graph.tensor import Tensor, holding
from recaffe.runtime.graph.writing import operator_def

__all__ = [
    "PredictorExportMeta",
    "get_meta_net_def",
    "get_predictor_exporter_helper",
    "load_from_db",
    "prepare_prediction_net",
    "save_to_db",
    "set_model_info",
]


@dataclass
class PredictorExportMeta:
    """What to export. Batch norm's running statistics are added to `parameters` if they are missing.

    `shapes` gives those of inputs and outputs that are not in the workspace. When the model is loaded,
    `global_init_net` runs after the parameters are read, and `extra_init_net` after that.
    """

    predict_net: Any
    parameters: Sequence[Any]
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    shapes: Mapping[Any, Sequence[int]] | None = None
    name: str = ""
    extra_init_net: Any = None
    global_init_net: Any = None
    net_type: str | None = None
    num_workers: int | None = None
    trainer_prefix: str | None = None

    def __post_init__(self) -> None:
        self.predict_net = as_message(self.predict_net)
        self.inputs, self.outputs = list(map(str, self.inputs)), list(map(str, self.outputs))
        for role, blobs in (("inputs", self.inputs), ("outputs", self.outputs)):
            assert len(set(blobs)) == len(blobs), f"a name is repeated among the {role}"
            both = sorted(set(map(str, self.parameters)).intersection(blobs))
            assert not both, f"{', '.join(both)} cannot be both parameters and {role}"
        listed = with_running_statistics(Parser(editing=True).parse(self.predict_net), self.parameters)
        self.parameters = [name for name in listed if name not in self.inputs]
        self.shapes = {str(name): shape for name, shape in (self.shapes or {}).items()}

    def inputs_name(self) -> str:
        return utils.get_comp_name(names.INPUTS_BLOB_TYPE, self.name)

    def outputs_name(self) -> str:
        return utils.get_comp_name(names.OUTPUTS_BLOB_TYPE, self.name)

    def parameters_name(self) -> str:
        return utils.get_comp_name(names.PARAMETERS_BLOB_TYPE, self.name)

    def global_init_name(self) -> str:
        return utils.get_comp_name(names.GLOBAL_INIT_NET_TYPE, self.name)

    def predict_init_name(self) -> str:
        return utils.get_comp_name(names.PREDICT_INIT_NET_TYPE, self.name)

    def predict_net_name(self) -> str:
        return utils.get_comp_name(names.PREDICT_NET_TYPE, self.name)

    def train_init_plan_name(self) -> str:
        return self._plan_name(names.TRAIN_INIT_PLAN_TYPE)

    def train_plan_name(self) -> str:
        return self._plan_name(names.TRAIN_PLAN_TYPE)

    def _plan_name(self, kind: str) -> str:
        return "_".join(filter(None, [self.trainer_prefix, kind, self.name]))


def get_predictor_exporter_helper(submodelNetName: str) -> PredictorExportMeta:
    """An empty description, for the names of a model's parts."""
    return PredictorExportMeta(core.Net(submodelNetName), [], [], [], name=submodelNetName)


def get_meta_net_def(
    predictor_export_meta: PredictorExportMeta, ws: Any = None, db_type: str | None = None
) -> MetaNetDef:
    """The model's description. `ws`, by default the current workspace, gives the shapes that are missing."""
    meta, model = predictor_export_meta, MetaNetDef()
    utils.AddBlobs(model, meta.parameters_name(), meta.parameters)
    utils.AddBlobs(model, meta.inputs_name(), meta.inputs)
    utils.AddBlobs(model, meta.outputs_name(), meta.outputs)
    utils.AddNet(model, meta.predict_init_name(), _predict_init_net(meta, ws or workspace.C.current()))
    utils.AddNet(model, meta.global_init_name(), _global_init_net(meta))
    utils.AddNet(model, meta.predict_net_name(), _predict_net(meta))
    return model


def _net(name: str, operators: Iterable[Any], extra: Any, **fields: Any) -> NetDef:
    net = core.Net(NetDef(name=name, op=operators, **fields))
    return (net if extra is None else net.AppendNet(core.Net(as_message(extra)))).Proto()


def _predict_init_net(meta: PredictorExportMeta, ws: Any) -> NetDef:
    """Caffe2 cannot create a net whose inputs do not exist, so they start as zeros."""
    blobs, shapes = [*meta.inputs, *meta.outputs], dict(meta.shapes or {})
    for name in (name for name in blobs if name not in shapes):
        if not ws.has_blob(name):
            raise WorkspaceError(f"the shape of {name!r} is unknown; run the net first, or give `shapes`")
        shapes[name] = ws.inner.blob(name).spec().shape
    fills = [operator_def("ConstantFill", [], [name], shape=shapes[name], value=0.0) for name in blobs]
    return _net("predict-init", fills, meta.extra_init_net, external_input=blobs)


def _global_init_net(meta: PredictorExportMeta) -> NetDef:
    reader = [names.PREDICTOR_DBREADER]
    load = operator_def("Load", reader, meta.parameters)
    return _net(
        "global-init", [load], meta.global_init_net, external_input=reader, external_output=meta.parameters
    )


def _predict_net(meta: PredictorExportMeta) -> NetDef:
    given = meta.predict_net
    return _net(
        given.name or "predict",
        given.op,
        None,
        arg=given.arg,
        type=meta.net_type,
        num_workers=meta.num_workers,
        device_option=given.device_option if given.HasField("device_option") else None,
        external_input=[*meta.inputs, *meta.parameters],
        external_output=meta.outputs,
    )


def set_model_info(meta_net_def: MetaNetDef, project_str: str, model_class_str: str, version: str) -> None:
    meta_net_def.modelInfo.MergeFrom(
        ModelInfo(project=project_str, modelClass=model_class_str, version=version)
    )


def save_to_db(
    db_type: str,
    db_destination: FilePath,
    predictor_export_meta: PredictorExportMeta,
    use_ideep: bool = False,
) -> None:
    """Write the model, with the values that its parameters have in the current workspace."""
    description = Tensor(holding(get_meta_net_def(predictor_export_meta).SerializeToString()))
    blobs = [names.META_NET_DEF, *predictor_export_meta.parameters]
    save = operator_def("Save", blobs, [], db=os.fspath(db_destination), db_type=db_type, absolute_path=True)
    workspace.C.current().inner.child({names.META_NET_DEF: description}).run_operator_once(save)


def load_from_db(filename: FilePath, db_type: str, device_option: DeviceOption | None = None) -> MetaNetDef:
    """The model's description. A reader is left in the workspace, for its global init net to load from.

    Its operators are moved to `device_option`, or to the device of the current scope if there is one.
    """
    reader = [names.PREDICTOR_DBREADER]
    workspace.RunOperatorOnce(operator_def("CreateDB", [], reader, db=os.fspath(filename), db_type=db_type))
    workspace.RunOperatorOnce(operator_def("Load", reader, [names.META_NET_DEF]))
    model = parse_binary(
        MetaNetDef, bytes(workspace.FetchBlob(names.META_NET_DEF)), f"the model in {filename}"
    )
    device = device_option or scope.CurrentDeviceScope()
    if device is not None:
        for op in (op for entry in model.nets for op in entry.value.op):
            op.device_option.CopyFrom(device)
    return model


def prepare_prediction_net(
    filename: FilePath, db_type: str, device_option: DeviceOption | None = None, *, allow_files: bool = False
) -> core.Net:
    """Load a model into the current workspace, and give its predict net, which is ready to run.

    Without `allow_files` the model may touch no file but the database that it is in.
    """
    model = load_from_db(filename, db_type, device_option)
    keys = (names.GLOBAL_INIT_NET_TYPE, names.PREDICT_INIT_NET_TYPE, names.PREDICT_NET_TYPE)
    global_init, predict_init, predict = nets = [core.Net(utils.GetNet(model, key)) for key in keys]
    if not allow_files:
        for net in nets:
            _confine(net.Proto(), filename, db_type)
    workspace.RunNetOnce(global_init)
    workspace.RunNetOnce(predict_init)
    workspace.CreateNet(predict, overwrite=True)
    return predict


def _confine(net: NetDef, filename: FilePath, db_type: str) -> None:
    """Have the net's Loads name the model's own database, and refuse all else that touches files.

    The reader's blob cannot be trusted: a model can put a saved reader of any database in it.
    """
    source = {"db": os.path.abspath(filename), "db_type": db_type, "absolute_path": True}
    others = NetDef(name=net.name)
    for op in net.op:
        if (op.type, *op.input) != ("Load", names.PREDICTOR_DBREADER) or op.input[0] in op.output:
            others.op.append(op)
            continue
        kept = [argument for argument in op.arg if argument.name not in (*source, "dbs")]
        del op.input[:], op.arg[:]
        op.arg.extend([*kept, *(make_argument(*item) for item in source.items())])
    require_no_files(others)

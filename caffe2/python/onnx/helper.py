"""Running, saving and timing Caffe2 nets, each in a workspace of its own."""

import timeit
from collections.abc import Mapping, Sequence
from typing import Any

from caffe2.python.functional import namedtupledict
from caffe2.python.onnx.workspace import Workspace
from recaffe.proto import NetDef, OperatorDef, WorkspaceError, load_net
from recaffe.proto.files import FilePath, write_file

__all__ = [
    "benchmark_caffe2_model",
    "benchmark_pytorch_model",
    "c2_native_run_net",
    "c2_native_run_op",
    "load_caffe2_net",
    "save_caffe2_net",
]


def c2_native_run_op(op_def: OperatorDef, inputs: Any) -> tuple[Workspace, Any]:
    """The workspace and the outputs, for a list of inputs or a dict of them."""
    ends: dict[str, Any] = {"external_input": op_def.input, "external_output": op_def.output}
    return c2_native_run_net(None, NetDef(op=[op_def], device_option=op_def.device_option, **ends), inputs)


def c2_native_run_net(
    init_net: NetDef | None, predict_net: NetDef, inputs: Any, debug_arg: Any = None
) -> tuple[Workspace, Any]:
    """The same for a net. A list goes to the external inputs that the init net does not fill."""
    workspace = Workspace()
    workspace.RunNetOnce(init_net or NetDef())
    if not isinstance(inputs, Mapping):
        names = [name for name in predict_net.external_input if not workspace.HasBlob(name)]
        names = names if len(names) == len(inputs) else list(predict_net.external_input)
        if len(inputs) > len(names):
            raise WorkspaceError(f"got {len(inputs)} inputs, but the net takes: {', '.join(names)}")
        inputs = dict(zip(names, inputs))
    for name, value in inputs.items():
        workspace.FeedBlob(name, value, predict_net.device_option)
    workspace.RunNetOnce(predict_net)
    outputs = list(predict_net.external_output)
    return workspace, namedtupledict("Outputs", outputs)(*workspace.FetchBlobs(outputs))


def load_caffe2_net(file: FilePath) -> NetDef:
    return load_net(file)


def save_caffe2_net(net: NetDef, file: FilePath, output_txt: bool = False) -> None:
    """With `output_txt`, the text form is written too, under the same name with "txt" added."""
    write_file(file, net.SerializeToString())
    if output_txt:
        write_file(f"{file}txt", str(net).encode())


def benchmark_caffe2_model(
    init_net: NetDef | None, predict_net: NetDef, warmup_iters: int = 3, main_iters: int = 10,
    layer_details: bool = True,
) -> float:  # fmt: skip
    """Milliseconds for a run. The init net has to fill the inputs too."""
    workspace = Workspace()
    workspace.RunNetOnce(init_net or NetDef())
    workspace.CreateNet(predict_net)
    return float(workspace.BenchmarkNet(predict_net.name, warmup_iters, main_iters, layer_details)[0])


def benchmark_pytorch_model(
    model: Any, inputs: Sequence[Any], training: bool = False, warmup_iters: int = 3, main_iters: int = 10,
    verbose: bool = False,
) -> float:  # fmt: skip
    """Milliseconds for `model(*inputs)`."""
    timer = timeit.Timer(lambda: model(*inputs))
    timer.timeit(warmup_iters)
    return 1000 * timer.timeit(main_iters) / main_iters

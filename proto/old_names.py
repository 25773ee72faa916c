"""Names that the schema once had, kept working in scripts and in text files."""

import re
from collections.abc import Callable
from typing import Any

from recaffe.proto import caffe2_pb2

_FIELDS = {"inputs": "input", "outputs": "output", "args": "arg", "operators": "op", "net_type": "type"}
_DEVICES = {name.removeprefix("PROTO_"): number for name, number in caffe2_pb2.DeviceTypeProto.items()}
_DEVICES["CUDNN"] = caffe2_pb2.PROTO_CUDA

# Strings and comments come first, so that what they contain is passed over.
_TOKEN = re.compile(
    r"""  "(?:[^"\\\n]|\\.)*" | '(?:[^'\\\n]|\\.)*' | \#.*
        | \b device_type \s*:\s* (?:PROTO_)? (?P<device>[A-Z]+) \b
        | \b (?P<field>inputs|outputs|args|operators|net_type) \b""",
    re.VERBOSE,
)


def modernize(text: str) -> str:
    """Respell old field and device names in a text-format message."""

    def respell(token: re.Match[str]) -> str:
        if token["device"] in _DEVICES:
            return f"device_type: {_DEVICES[token['device']]}"
        return _FIELDS.get(token["field"], token[0])

    return _TOKEN.sub(respell, text)


def alias_cuda_gpu_id() -> None:
    """Make `cuda_gpu_id` another name for DeviceOption.device_id."""
    option: Any = caffe2_pb2.DeviceOption
    construct = option.__init__

    def current(name: str) -> str:
        return "device_id" if name == "cuda_gpu_id" else name

    def taking_either_name(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, name, *rest: method(self, current(name), *rest)

    option.__init__ = lambda self, **fields: construct(self, **{current(k): v for k, v in fields.items()})
    for name in ("__getattribute__", "__setattr__", "HasField", "ClearField"):
        setattr(option, name, taking_either_name(getattr(option, name)))

"""Following a change to an operator into the nets and links that it holds."""

from collections.abc import Iterator, Mapping, MutableSequence

from recaffe.proto import DeviceOption, NetDef, OperatorDef

_RECURRENT = ("RecurrentNetwork", "RecurrentNetworkGradient")
# Do's net has names of its own.
_SHARING_NAMES = ("If", "AsyncIf", "While", "ONNXWhile", *_RECURRENT)


def rename_within(op: OperatorDef, names: Mapping[str, str]) -> None:
    """Rename blobs in an operator's arguments, as has been done in its inputs and outputs."""

    def rename(blobs: MutableSequence[str]) -> None:
        blobs[:] = [names.get(name, name) for name in blobs]

    for argument in op.arg if op.type in _SHARING_NAMES else ():
        if argument.HasField("n"):
            rename(argument.n.external_input)
            rename(argument.n.external_output)
            for inner in argument.n.op:
                rename(inner.input)
                rename(inner.output)
                rename_within(inner, names)
        elif argument.name == "timestep":
            argument.s = names.get(argument.s.decode(), argument.s.decode()).encode()
        elif argument.name == "backward_link_external":  # each is named after a state or an input
            stems = (name.decode().removesuffix("_grad") for name in argument.strings)
            argument.strings[:] = [f"{names.get(stem, stem)}_grad".encode() for stem in stems]
        elif argument.strings:
            argument.strings[:] = [
                names.get(name.decode(), name.decode()).encode() for name in argument.strings
            ]


def step_nets(net: NetDef) -> Iterator[NetDef]:
    """The nets inside its recurrent operators, at any depth."""
    for inner in (argument.n for op in net.op for argument in op.arg if argument.name.endswith("step_net")):
        yield inner
        yield from step_nets(inner)


def for_inference(op: OperatorDef, device: DeviceOption | None) -> None:
    """Drop a backward step net, and move the operator and its nets to `device` if that is given."""
    for index in (k for k, argument in enumerate(list(op.arg)) if argument.name == "backward_step_net"):
        del op.arg[index]
    if device is not None:
        op.device_option.device_type, op.device_option.device_id = device.device_type, device.device_id
    for inner in (inner for argument in op.arg for inner in argument.n.op):
        for_inference(inner, device)

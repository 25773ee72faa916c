"""The block in which `net_builder.ops` adds operators. Scripts know it as `net_builder.NetBuilder`."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

from caffe2.python import context, core


class NetBuilder(context.Managed):
    """Collects nets, steps and inner builders, in order. `core.to_execution_step` makes a step of it.

    A builder that has a stop blob repeats until that is true.
    """

    _runs_once = False  # even with a stop blob

    def __init__(
        self,
        name: str | None = None,
        initial_scope: Iterable[Any] | None = None,
        _stop_blob_required: bool = False,
        _stop_blob: Any = None,
        _fullname: str | None = None,
        _use_control_ops: bool = False,
    ) -> None:
        self._outer: NetBuilder | None = NetBuilder.current(required=False)
        self.name: str = _fullname or "/".join(filter(None, [self._outer and self._outer.name, name]))
        self._use_control_ops: bool = _use_control_ops or bool(self._outer and self._outer._use_control_ops)
        self._given = set(map(str, initial_scope or ())) | (self._outer._scope() if self._outer else set())
        self._stop_blob, self._stop_blob_required = _stop_blob, _stop_blob_required
        self._children: list[Any] = []
        self._net: core.Net | None = None
        self._is_frozen = False

    def __str__(self) -> str:
        return self.name or "net_builder"

    def __exit__(self, *args: Any) -> None:
        try:
            if args[0] is None:
                self._finish()
        finally:
            super().__exit__(*args)
            self.freeze()

    def _finish(self) -> None:
        """The block has ended without an error, and the builder is still current."""
        assert self._stop_blob is not None or not self._stop_blob_required, (
            f"{self} would never end; give it an ops.stop_if"
        )
        if self._use_control_ops and self._children:
            self._children = [self.merge_nets(self._children, self._given)]

    def _scope(self) -> set[str]:
        """The blobs that the body of an If or While operator would share, if it came next."""
        nets = (child for child in self._children if isinstance(child, core.Net))
        return self._given.union(*(net.UsedBlobNames() for net in nets))

    def add(self, child: Any) -> Any:
        assert not self._is_frozen, f"{self} has been built, and can no longer change"
        assert (
            not self._use_control_ops
            or isinstance(child, core.Net)
            or (isinstance(child, NetBuilder) and child._stop_blob is None)
        ), f"{self} makes one net, so it takes only nets, ops.IfNet and ops.WhileNet"
        self._children.append(child)
        self._net = child if isinstance(child, core.Net) else None
        return child

    def current_net(self, name: str | None = None) -> core.Net:
        """The net that operators go to. With a name, a new one starts."""
        if self._net is None or name is not None:
            self.add(core.Net(f"{self}/{name}" if name else str(self)))
        assert self._net is not None
        return self._net

    def stop_blob(self) -> Any:
        assert not self._use_control_ops, f"{self} makes one net, which cannot stop part of the way"
        if self._stop_blob is None:
            first = core.Net(f"{self}/start")
            self._stop_blob = first.Const(False)
            self._children.insert(0, first)
        return self._stop_blob

    def stop_if(self, blob: Any) -> None:
        """Leave the block here if the blob is true."""
        stop = self.stop_blob()
        self.current_net().Or([stop, blob], [stop])
        self._net = None  # a step looks at its stop blob between nets

    def freeze(self) -> None:
        self._net, self._is_frozen = None, True

    def get(self) -> list[Any]:
        self.freeze()
        return self._children

    def as_step(self, name: str | None = None) -> core.ExecutionStep:
        only_once = self._runs_once and self._stop_blob is not None
        return core.execution_step(
            name or str(self), self.get(), should_stop_blob=self._stop_blob, only_once=only_once or None
        )

    @staticmethod
    def merge_nets(nets_or_builders: Iterable[Any], outer_blob_names: Container[str]) -> Any:
        """The first net, with the others appended. It declares only the outputs that are outer blobs."""
        first, *others = [*_nets_in(nets_or_builders)] or [None]
        if first is not None:
            for net in others:
                first.AppendNet(net)
                for key, values in net._attributes.items():
                    first._attributes[key] += values
            outputs = first.Proto().external_output
            outputs[:] = [name for name in outputs if name in outer_blob_names]
        return first


def _nets_in(parts: Iterable[Any]) -> Iterator[Any]:
    for part in parts:
        assert isinstance(part, NetBuilder | core.Net), f"cannot merge a {type(part).__name__} into a net"
        yield from _nets_in(part.get()) if isinstance(part, NetBuilder) else [part]

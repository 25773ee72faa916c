"""Which write of a blob each operator reads. Scripts that cut nets up reach these through `core`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from caffe2.python._handles import as_message

# A blob's name, and how many times the net has written it so far.
Version = tuple[str, int]
# What each operator reads, and what it writes.
Ssa = Sequence[tuple[Sequence[Version], Sequence[Version]]]


def get_ssa(net: Any, blob_versions: dict[str, int] | None = None) -> tuple[Ssa, dict[str, int]]:
    """The versions that each operator reads and writes, and the last version of each blob."""
    definition, latest = as_message(net), {} if blob_versions is None else blob_versions
    for name in definition.external_input:
        latest.setdefault(name, 0)
    ssa = []
    for op in definition.op:
        reads = [(name, latest.setdefault(name, 0)) for name in op.input]
        latest.update({name: latest.get(name, 0) + 1 for name in op.output})
        ssa.append((reads, [(name, latest[name]) for name in op.output]))
    return ssa, latest


def get_undefined_blobs(ssa: Ssa) -> set[str]:
    """The blobs that are read before anything writes them."""
    return {name for reads, _ in ssa for name, version in reads if version == 0}


def get_output_producers(ssa: Ssa) -> dict[Version, int]:
    """The index of the operator that writes each version."""
    return {version: index for index, (_, writes) in enumerate(ssa) for version in writes}


def get_op_ids_in_path(
    ssa: Ssa, blob_versions: Mapping[str, int], inputs: Iterable[Any], outputs: Iterable[Any]
) -> list[int]:
    """The indices of the operators that `outputs` need when `inputs` are given."""
    given, needed = ({(str(blob), blob_versions[str(blob)]) for blob in side} for side in (inputs, outputs))
    chosen = []
    for index, (reads, writes) in reversed(list(enumerate(ssa))):
        if any(version in needed and version not in given for version in writes):
            needed.update(reads)
            chosen.append(index)
    return chosen[::-1]

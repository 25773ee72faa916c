"""Prints operators.md from the operators' definitions. `make docs` runs it."""

import dataclasses
import inspect

import recaffe.runtime  # noqa: F401  (it defines the control-flow operators)
from recaffe.operators import OPERATORS, Operator, cpu, cuda
from recaffe.operators.base import NoGradient
from recaffe.operators.gradient import Gradient, SecondGradient
from recaffe.operators.layout import Padded, Windowed

HEADER = """# Operators

Generated from the definitions by `make docs`.

In a signature, `?` marks an optional blob and `*` one that repeats. Every operator has a NumPy reference,
which takes float16, float32 and float64. *Kernels* are the tuned ones, for float32. Those that are generated
fuse with their neighbours, and take integers too.

Two sets of arguments are shared:

- **padding**: `pads`, else `pad`, else all four of `pad_t`, `pad_l`, `pad_b` and `pad_r`. `legacy_pad` is
  1 for no padding, 2 for an output of size / stride, and 3 for Caffe's pooling, which rounds up.
- **window**: padding, and `kernels`, else `kernel`, else both `kernel_h` and `kernel_w`; likewise for
  `stride` and `dilation`."""

# The folders and modules of each family. A module that is not named goes with its folder.
FAMILIES = {
    "Arithmetic": "math",
    "Activations": "math.activations nn.softmax",
    "Logic": "math.logic",
    "Matrix products": "math.matrix math.distances",
    "Reductions": "math.reductions math.moments math.statistics",
    "Ranking": "math.ranking sparse.top_k",
    "Shapes and copies": "tensor math.casts",
    "Indexing": "tensor.gathering tensor.masks sparse.row_updates",
    "Fills and sampling": "tensor.fills sparse.sampling",
    "Strings": "tensor.strings",
    "Layers": "nn host_ops.ragged_dropout",
    "Pooling and resizing": "nn.pooling nn.resampling nn.images",
    "Normalization": "nn.normalization nn.lrn nn.rescaling nn.batch_statistics",
    "Losses": "nn.losses nn.softmax_losses nn.ranking_losses",
    "Metrics": "nn.metrics host_ops.meters",
    "Detection": "detection",
    "Sequences": "sequence host_ops.recurrent",
    "Segments and embeddings": "sparse.segments tensor.lengths",
    "Quantized embeddings": "sparse.rowwise_quantized",
    "Sparse features": "sparse tensor.encodings",
    "Indexes and maps": "host_ops.lookups",
    "Optimizers": "training",
    "Int8 and mobile": "mobile",
    "ONNX forms": "onnx",
    "Control flow": "host_ops.control host_ops.loops host_ops.python",
    "Saving and loading": "host_ops.checkpoints",
    "Readers": "host_ops.readers host_ops.text_files host_ops.images",
    "Datasets": "host_ops.datasets host_ops.collecting",
    "Queues": "host_ops.queues",
    "Counters and timers": "host_ops.counters",
    "Distributed training": "host_ops.collectives host_ops.stores training.replicas",
    "Debugging and utilities": "host_ops",
}


# They belong to element-wise families, but use types or functions that no kernel is generated for.
WITHOUT_FORMULAS = """
    Acos Asin Atan Cbrt Cosh CoshGradient DecayAdagrad FloatToHalf HalfToFloat Int8Softmax Mod OnnxMod Sinh
    SinhGradient
""".split()  # noqa: SIM905


def arguments(kind):
    shared, name = next(
        (
            (base, name)
            for base, name in ((Windowed, "window"), (Padded, "padding"))
            if issubclass(kind, base)
        ),
        (Operator, ""),
    )
    inherited = {field.name for field in dataclasses.fields(shared)} - {"order"} if name else set()
    own = [field for field in dataclasses.fields(kind) if field.name not in inherited]
    return [name] * bool(name) + [
        f"`{f.name}`" if f.default in (None, ()) else f"`{f.name}={f.default!r}`" for f in own
    ]


def kernels(kind):
    engines = (
        engine for engine in (cpu.NUMBA, cuda.CUDA) if kind in engine.kernels or is_generated(kind, engine)
    )
    return ", ".join(engine.name + " (generated)" * (kind not in engine.kernels) for engine in engines)


def is_generated(kind, engine):
    return engine.elementwise and kind.elementwise and kind.type_name not in WITHOUT_FORMULAS


def gradient(kind):
    first = kind.gradient_type
    if kind.gradient is NoGradient.gradient:
        return "none flows through it"
    if first is None:
        return "none" if kind.gradient is Operator.gradient else "by other operators, where there is one"
    notes = [f"kernels: {kernels(first)}"] * bool(kernels(first)) + ["differentiable"] * bool(
        first.gradient_type
    )
    return "; ".join([f"`{first.type_name}({first.ports})`", *notes])


def entry(name, kind):
    facts = {
        "Also called": ", ".join(
            alias for alias, other in OPERATORS.items() if other is kind and alias != name
        ),
        "Arguments": ", ".join(arguments(kind)),
        "Gradient": gradient(kind),
        "Kernels": kernels(kind),
    }
    lines = [f"- {label}: {text}" for label, text in facts.items() if text]
    return "\n".join([f"## {name}\n\n`{kind.ports}`. {inspect.getdoc(kind)}\n", *lines])


def family(kind):
    folder, module = kind.__module__.split(".")[-2:]
    places = {place: name for name, listed in FAMILIES.items() for place in listed.split()}
    return places.get(f"{folder}.{module}") or places[folder]


def index(kinds):
    rows = ["| Family | Operators |", "|---|---|"]
    for title in FAMILIES:
        names = [
            name for name in sorted(kinds) if family(kinds[name]) == title and not name.endswith("Gradient")
        ]
        rows += [f"| {title} | {', '.join(f'[{name}](#{name.lower()})' for name in names)} |"] * bool(names)
    return "\n".join(rows)


def page():
    kinds = {
        kind.type_name: kind for kind in OPERATORS.values() if not issubclass(kind, Gradient | SecondGradient)
    }
    return "\n\n".join([HEADER, index(kinds), *(entry(name, kinds[name]) for name in sorted(kinds))])


if __name__ == "__main__":
    print(page())

"""What a recurrent cell is, and the cells that are made of others. Scripts reach them through `rnn_cell`."""

import contextlib
import inspect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from caffe2.python import brew, recurrent
from caffe2.python._references import BlobReference, references
from caffe2.python.model_helper import ModelHelper
from caffe2.python.modeling.parameter_sharing import ParameterSharing
from caffe2.python.scope import NameScope
from recaffe.proto import DeviceOption, RecaffeError, TensorProto

Blob = Any
# Further inputs of a step, each with its size.
Extras = Sequence[tuple[Blob, int]] | None


def within(name: str | None) -> contextlib.AbstractContextManager[Any]:
    return NameScope(name) if name else contextlib.nullcontext()


def _reference(blob: Blob) -> Blob:
    """A name as it is in the current scope, so that a cell's own scope leaves it alone."""
    return None if blob is None else references(blob)[0]


class RNNCell:
    """One step of a recurrent net, on tensors of (1, batch, size).

    A subclass defines `apply_override` and `get_state_names_override`, whose blobs go in the cell's name
    scope. Or it defines `_apply` and `get_state_names`, and names blobs with `scope`.
    """

    def __init__(self, name: str | None = None, forward_only: bool = False, initializer: Any = None) -> None:
        self.name, self.forward_only, self.initializer = name, forward_only, initializer
        self.recompute_blobs: list[Blob] = []

    def scope(self, name: str) -> str:
        """The name of one of the cell's blobs."""
        return name if self.name is None else f"{self.name}/{name}"

    def apply_over_sequence(
        self,
        model: ModelHelper,
        inputs: Blob,
        seq_lengths: Blob = None,
        initial_states: Sequence[Blob] | None = None,
        outputs_with_grads: Iterable[int] | None = None,
    ) -> tuple[Blob, Sequence[Blob]]:
        """The output for (steps, batch, size), and for each state its value after every step and its last."""
        initial_states = self._initial_states(model, initial_states)
        sequence = self.prepare_input(model, inputs)
        step = ModelHelper(name=self.name, init_params=model.init_params, param_model=model)
        names = [f"{name}_prev" for name in self.get_state_names()]
        if len(initial_states) != len(names):
            raise RecaffeError(
                f"the cell has {len(names)} states, but got {len(initial_states)} initial ones"
            )
        input_t, timestep, *before = step.net.AddScopedExternalInputs("input_t", "timestep", *names)
        after = self._apply(step, input_t, seq_lengths, before, timestep, None)
        step.net.AddExternalOutputs(*(blob for blob in after if blob not in step.net.external_outputs))
        states = recurrent.recurrent_net(
            net=model.net,
            cell_net=step.net,
            inputs=[(input_t, sequence)],
            initial_cell_inputs=list(zip(before, initial_states)),
            links=dict(zip(before, after)),
            timestep=timestep,
            scope=self.name,
            outputs_with_grads=[2 * self.get_output_state_index()]
            if outputs_with_grads is None
            else outputs_with_grads,
            recompute_blobs_on_backward=self.recompute_blobs,
            forward_only=self.forward_only,
        )
        return self._prepare_output_sequence(model, states), states

    def _initial_states(self, model: ModelHelper, given: Sequence[Blob] | None) -> Sequence[Blob]:
        if given is not None:
            return given
        if self.initializer is None:
            raise RecaffeError("give the cell initial_states, or an initializer")
        with within(self.name):
            return self.initializer.create_states(model)  # type: ignore[no-any-return]

    def apply(
        self, model: ModelHelper, input_t: Blob, seq_lengths: Blob, states: Sequence[Blob], timestep: Blob
    ) -> tuple[Blob, Sequence[Blob]]:
        """The output and the states after one step, as a decoder's search needs them."""
        states = self._apply(model, self.prepare_input(model, input_t), seq_lengths, states, timestep, None)
        return self._prepare_output(model, states), states

    def _apply(
        self, model: ModelHelper, input_t: Blob, seq_lengths: Blob, states: Sequence[Blob], timestep: Blob,
        extra_inputs: Extras = None,
    ) -> Sequence[Blob]:  # fmt: skip
        """The states after one step, for an input that has been prepared."""
        given = [
            _reference(input_t),
            _reference(seq_lengths),
            list(map(_reference, states)),
            _reference(timestep),
        ]
        extras = extra_inputs and [(_reference(blob), size) for blob, size in extra_inputs]
        takes_extras = extras or "extra_inputs" in inspect.signature(self.apply_override).parameters
        with within(self.name):
            return self.apply_override(model, *given, *[extras] * bool(takes_extras))

    def apply_override(self, model: ModelHelper, *inputs: Any) -> Sequence[Blob]:
        """`_apply` in the cell's name scope, with the same arguments."""
        raise NotImplementedError(f"{type(self).__name__} defines neither apply_override nor _apply")

    def prepare_input(self, model: ModelHelper, input_blob: Blob) -> Blob:
        """What can be done to all the steps' inputs at once."""
        return input_blob

    def get_output_state_index(self) -> int:
        return 0

    def get_state_names(self) -> Sequence[str]:
        return list(map(self.scope, self.get_state_names_override()))

    def get_state_names_override(self) -> Sequence[str]:
        raise NotImplementedError(f"{type(self).__name__} does not name its states")

    def get_output_dim(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} does not give the size of its output")

    def _prepare_output(self, model: ModelHelper, states: Sequence[Blob]) -> Blob:
        return states[self.get_output_state_index()]

    def _prepare_output_sequence(self, model: ModelHelper, state_outputs: Sequence[Blob]) -> Blob:
        return state_outputs[2 * self.get_output_state_index()]


class DropoutCell(RNNCell):
    """Another cell with dropout on its output, but not on the states that it hands on."""

    def __init__(
        self,
        internal_cell: RNNCell,
        dropout_ratio: float | None = None,
        use_cudnn: bool = False,
        **kwargs: Any,
    ) -> None:
        assert "is_test" in kwargs, "a DropoutCell needs the argument is_test"
        self.is_test = kwargs.pop("is_test")
        super().__init__(**{"initializer": internal_cell.initializer, **kwargs})
        self.internal_cell, self.dropout_ratio, self.use_cudnn = internal_cell, dropout_ratio, use_cudnn
        self._uses = itertools.count()

    def prepare_input(self, model: ModelHelper, input_blob: Blob) -> Blob:
        return self.internal_cell.prepare_input(model, input_blob)

    def get_output_state_index(self) -> int:
        return self.internal_cell.get_output_state_index()

    def get_state_names(self) -> Sequence[str]:
        return self.internal_cell.get_state_names()

    def get_output_dim(self) -> int:
        return self.internal_cell.get_output_dim()

    def _apply(self, model: ModelHelper, *args: Any, **kwargs: Any) -> Sequence[Blob]:
        return self.internal_cell._apply(model, *args, **kwargs)

    def _prepare_output(self, model: ModelHelper, states: Sequence[Blob]) -> Blob:
        return self._dropped(model, self.internal_cell._prepare_output(model, states))

    def _prepare_output_sequence(self, model: ModelHelper, state_outputs: Sequence[Blob]) -> Blob:
        return self._dropped(model, self.internal_cell._prepare_output_sequence(model, state_outputs))

    def _dropped(self, model: ModelHelper, output: Blob) -> Blob:
        if not self.dropout_ratio or self.forward_only:
            return output
        name = f"{output}_with_dropout_mask{next(self._uses)}"
        with within(self.name):
            return brew.dropout(model, output, name, ratio=float(self.dropout_ratio), is_test=self.is_test)


class MultiRNNCellInitializer:
    """The initial states of several cells, each in its layer's scope."""

    def __init__(self, cells: Sequence[RNNCell]) -> None:
        self.cells = cells

    def create_states(self, model: ModelHelper) -> list[Blob]:
        states: list[Blob] = []
        for k, cell in enumerate(self.cells):
            with NameScope(f"layer_{k}"):
                states += cell._initial_states(model, None)
        return states


class MultiRNNCell(RNNCell):
    """Cells on top of each other. A layer in `residual_output_layers` adds its input to its output."""

    def __init__(
        self, cells: Sequence[RNNCell], residual_output_layers: Iterable[int] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**{"initializer": MultiRNNCellInitializer(cells), **kwargs})
        self.cells, self.residual_output_layers = cells, list(residual_output_layers or ())
        names = [list(map(self.layer_scoper(k), cell.get_state_names())) for k, cell in enumerate(cells)]
        self.state_names = [name for layer in names for name in layer]
        self._starts = list(itertools.accumulate(map(len, names), initial=0))
        first = max(k for k in range(len(cells)) if not k or k not in self.residual_output_layers)
        # The layers whose outputs add up to this cell's, and the states that those are.
        self.output_connected_layers = list(range(first, len(cells)))
        self.output_indices = [
            self._starts[k] + cells[k].get_output_state_index() for k in self.output_connected_layers
        ]

    def layer_scoper(self, layer_id: int) -> Any:
        """A function that gives the name of one of a layer's blobs."""
        return lambda name: self.scope(f"layer_{layer_id}/{name}")

    def prepare_input(self, model: ModelHelper, input_blob: Blob) -> Blob:
        input_blob = _reference(input_blob)
        with within(self.name):
            return self.cells[0].prepare_input(model, input_blob)

    def _apply(
        self, model: ModelHelper, input_t: Blob, seq_lengths: Blob, states: Sequence[Blob], timestep: Blob,
        extra_inputs: Extras = None,
    ) -> Sequence[Blob]:  # fmt: skip
        below, lengths, timestep = map(_reference, (input_t, seq_lengths, timestep))
        extras = extra_inputs and [(_reference(blob), size) for blob, size in extra_inputs]
        before, after = list(map(_reference, states)), list[Blob]()
        for k, cell in enumerate(self.cells):
            with within(self.name), NameScope(f"layer_{k}"):
                prepared = cell.prepare_input(model, below) if k else below
                own = cell._apply(
                    model, prepared, lengths, self._of_layer(k, before), timestep, None if k else extras
                )
                after += own
                if k + 1 < len(self.cells):
                    output, is_residual = (
                        cell._prepare_output(model, own),
                        k and k in self.residual_output_layers,
                    )
                    below = model.net.Sum([output, below], f"residual_output_{k}") if is_residual else output
        return after

    def _of_layer(self, k: int, blobs: Sequence[Blob], each: int = 1) -> Sequence[Blob]:
        return blobs[each * self._starts[k] : each * self._starts[k + 1]]

    def get_state_names(self) -> Sequence[str]:
        return self.state_names

    def get_output_state_index(self) -> int:
        return self._starts[-2] + self.cells[-1].get_output_state_index()

    def get_output_dim(self) -> int:
        return self.cells[-1].get_output_dim()

    def _prepare_output(self, model: ModelHelper, states: Sequence[Blob]) -> Blob:
        layers = self.output_connected_layers
        outputs = [self.cells[k]._prepare_output(model, self._of_layer(k, states)) for k in layers]
        return model.net.Sum(outputs, self.scope("residual_output")) if outputs[1:] else outputs[0]

    def _prepare_output_sequence(self, model: ModelHelper, states: Sequence[Blob]) -> Blob:
        layers = self.output_connected_layers
        outputs = [
            self.cells[k]._prepare_output_sequence(model, self._of_layer(k, states, 2)) for k in layers
        ]
        return model.net.Sum(outputs, self.scope("residual_output_sequence")) if outputs[1:] else outputs[0]


class UnrolledCell(RNNCell):
    """Another cell, written out for exactly `T` steps with no RecurrentNetwork."""

    def __init__(self, cell: RNNCell, T: int) -> None:
        super().__init__()
        self.cell, self.T = cell, T

    def apply_over_sequence(
        self,
        model: ModelHelper,
        inputs: Blob,
        seq_lengths: Blob = None,
        initial_states: Sequence[Blob] | None = None,
        outputs_with_grads: Iterable[int] | None = None,
    ) -> tuple[Blob, Sequence[Blob]]:
        cell, lengths, history = self.cell, _reference(seq_lengths), list[Sequence[Blob]]()
        states: Sequence[Blob] = list(map(_reference, cell._initial_states(model, initial_states)))
        sequence = _reference(cell.prepare_input(model, inputs))
        rows = [BlobReference(f"{sequence}_timestep_{t}") for t in range(self.T)]
        model.net.Split(sequence, rows, axis=0)
        for t, row in enumerate(rows):
            with ParameterSharing({f"timestep_{t}": ""}), NameScope(f"timestep_{t}"):
                timestep = model.param_init_net.ConstantFill(
                    [],
                    "timestep",
                    shape=[1],
                    value=t,
                    dtype=TensorProto.INT32,
                    device_option=DeviceOption(device_type=0),
                )
                history.append(states := cell._apply(model, row, lengths, states, timestep, None))
        outputs: list[Blob] = []
        for steps in zip(*history):
            name = str(steps[0]).replace("timestep_0/", "", 1) + "_concat"
            outputs += [
                model.net.Concat(steps, [BlobReference(name), BlobReference(f"{name}_info")], axis=0)[0],
                steps[-1],
            ]
        graded = (
            {2 * cell.get_output_state_index()} if outputs_with_grads is None else set(outputs_with_grads)
        )
        for k, output in enumerate(outputs):
            if k not in graded:
                model.net.ZeroGradient(output, [])
        return cell._prepare_output_sequence(model, outputs), outputs

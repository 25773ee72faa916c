"""Ordering the steps of a partition so that a GPU does not stop for the host."""

from recaffe.operators.backend.buffer import Block
from recaffe.runtime.compile.steps import Lowered, Mode


def host_steps_first(lowered: Lowered) -> Lowered:
    """Move ahead the copies and the CPU's steps that need no GPU's kernel, such as a learning rate's.

    A copy from the host waits for the kernels before it.
    """
    steps = lowered.steps
    if not any(step.gpu for step in steps):
        return lowered
    in_loops = {
        k for end, step in enumerate(steps) if step.repeats for k in range(end - step.repeats, end + 1)
    }
    early, late, pending = [], [], set[Block]()
    for index, step in enumerate(steps):
        is_fixed = step.mode == Mode.GPU or index in in_loops or step.work.has_effects
        if is_fixed or not pending.isdisjoint(step.blocks()):
            late.append(index)
            pending |= {*step.blocks()}.difference(x.block for x in step.inputs)
        else:
            early.append(index)
    position = {old: new for new, old in enumerate(early + late)}
    stored = {number: (position[index], buffer) for number, (index, buffer) in lowered.stored.items()}
    return lowered._replace(steps=[steps[index] for index in position], stored=stored)

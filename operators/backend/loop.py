"""How the body of a loop sees its rows: through windows, which are blocks with no memory of their own."""

from typing import NamedTuple

from recaffe.operators.backend.buffer import Buffer


class Window(NamedTuple):
    """In step t, `view` is `rows[t]`. With `first` it is the row before, and in the first step that."""

    view: Buffer
    rows: Buffer  # in the order of the steps
    is_ring: bool = False  # there are two rows, which the steps take in turn
    first: Buffer | None = None

    def at(self, step: int) -> Buffer:
        if self.first and not step:
            return self.first
        row = step - bool(self.first)
        return self.rows[row % 2 if self.is_ring else row]

"""Operators that change a few rows of a large table."""

from typing import Any, ClassVar

from recaffe.operators.base import Operator
from recaffe.operators.spec import Array


class RowUpdate(Operator):
    """Defined by what it does in place, so that a net that overwrites a table need not copy it."""

    # The inputs that its leading outputs replace, in the outputs' order.
    tables: ClassVar[tuple[int, ...]]

    def update(self, *inputs: Any, **_: Any) -> None:
        """Edit the tables in place. Indices are checked first, so that a failure changes nothing."""
        raise NotImplementedError

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        own = [x.copy() if index in self.tables else x for index, x in enumerate(inputs)]
        self.update(*own)
        return tuple(own[index] for index in self.tables)

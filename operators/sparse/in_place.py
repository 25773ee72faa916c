"""The two halves of a sparse update on a GPU, each of which is compiled alone. No net names these."""

from typing import Any

from recaffe.operators.base import Rng, SelfChecking
from recaffe.operators.sparse.row_updates import RowUpdate
from recaffe.operators.spec import FLOAT32, INT32, Array, Spec


class SavedRows(SelfChecking):
    """From indices and tables, the rows that an update can touch even if it fails, and their values."""

    type_name = "SavedRows"

    def infer(self, indices: Spec, *tables: Spec) -> tuple[Spec, ...]:
        return Spec((indices.size,), INT32), *(x.like((indices.size, *x.shape[1:])) for x in tables)


class InPlace(SelfChecking):
    """An update whose kernel writes to its inputs. It gives only what replaces the gradient, if anything."""

    type_name, has_effects = "InPlace", True

    update: RowUpdate

    @property
    def replaces_gradient(self) -> bool:
        return self.update.indexed_tables != self.update.tables

    def infer(self, *inputs: Spec) -> Spec:
        others = [inputs[k] for k in self.update.tables if k not in self.update.indexed_tables]
        return others[0].like() if others else Spec((), FLOAT32)

    def __call__(self, *inputs: Array, rng: Rng = None) -> Any:
        """Its kernel declines only what is wrong, so this is left to say what."""
        self.update(*inputs)
        raise AssertionError(f"the kernel of {self.update.type_name} declined valid inputs")

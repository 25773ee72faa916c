"""Collecting all that stops a translation, so that it is reported at once."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from recaffe.operators import NeedsData
from recaffe.proto import OperatorError, RecaffeError


class UntranslatableError(OperatorError):
    """A model has operators with no translation. `operators` names their types."""

    def __init__(self, message: str, operators: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.operators = operators


class Obstacles:
    def __init__(self) -> None:
        self._places: dict[tuple[str, str], list[str]] = defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self._places)

    def add(self, kind: str, place: str, reason: str = "") -> None:
        """Without a reason, no operator of this kind is translated."""
        self._places[kind, reason].append(place)

    @contextmanager
    def noted(self, kind: str, place: str) -> Iterator[None]:
        """Record a rule's refusal and go on."""
        try:
            yield
        except NeedsData as unknown:
            if not self._places:  # or else it may only be that an earlier operator was left out
                self.add(kind, place, str(unknown) or "its shapes depend on the data")
        except RecaffeError as refusal:
            self.add(kind, place, str(refusal))

    def counts(self) -> dict[str, int]:
        """How many operators of each kind are in the way."""
        return Counter(kind for (kind, _), places in self._places.items() for _ in set(places))

    def check(self, heading: str) -> None:
        lacking = sorted(kind for kind, reason in self._places if not reason)
        faults = [f"there is no translation for {', '.join(lacking)}"] if lacking else []
        for (kind, reason), (first, *others) in self._places.items():
            more = f" and {len(others)} more" if others else ""
            faults += [f"{kind} at {first!r}{more}: {reason}"] if reason else []
        if faults:
            kinds = tuple(sorted({kind for kind, _ in self._places}))
            raise UntranslatableError(f"{heading}: {'; '.join(faults)}", kinds)

"""The best labels for a sequence of scores: by CTC, in which class 0 is the blank, or by a CRF."""

from collections import defaultdict

import numpy as np

from recaffe.operators.base import NoGradient
from recaffe.operators.checks import require_per_row, require_positive
from recaffe.operators.registry import operator
from recaffe.operators.spec import INT32, Array, Spec, require, require_in_range, require_shape, wide

Labels = tuple[int, ...]


class Decoder(NoGradient):
    chooses = True

    def infer(self, scores: Spec, lengths: Spec | None = None) -> tuple[Spec, ...]:
        fits = scores.ndim == 3 and scores.shape[2]
        require(fits, f"scores should be (steps, sequences, classes), got shape {scores.shape}")
        require_per_row(scores.shape[1], lengths=lengths)
        return self.infer_by_running(scores, lengths)

    def sequences(self, scores: Array, lengths: Array | None) -> list[Array]:
        lengths = np.full(scores.shape[1], len(scores)) if lengths is None else lengths.ravel()
        require_in_range("lengths", lengths, len(scores) + 1)
        return [scores[:length, k] for k, length in enumerate(lengths)]


def _ragged(found: list[Labels]) -> tuple[Array, Array]:
    return np.array(list(map(len, found)), INT32), np.array([c for labels in found for c in labels], INT32)


@operator("scores lengths:int? -> label_counts labels")
class CTCGreedyDecoder(Decoder):
    """The best class at each step, without blanks and, with `merge_repeated`, without repeats."""

    merge_repeated: bool = True

    def reference(self, scores: Array, lengths: Array | None = None) -> tuple[Array, Array]:
        found = []
        for best in (sequence.argmax(1) for sequence in self.sequences(scores, lengths)):
            is_new = np.diff(best, prepend=0) != 0 if self.merge_repeated else True
            found.append(tuple(best[(best != 0) & is_new].tolist()))
        return _ragged(found)


@operator("probabilities lengths:int? -> label_counts labels label_probabilities?")
class CTCBeamSearchDecoder(Decoder):
    """The `num_candidates` likeliest labellings of each sequence, by a beam search over prefixes.

    A step tries only the classes that are likelier than `prune_threshold`, if there are any.
    """

    beam_width: int = 10
    prune_threshold: float = 0.001
    num_candidates: int = 1

    def __post_init__(self) -> None:
        require_positive("beam_width", self.beam_width)
        require_positive("num_candidates", self.num_candidates)

    def reference(self, scores: Array, lengths: Array | None = None) -> tuple[Array, ...]:
        found: list[tuple[Labels, float]] = []
        for sequence in self.sequences(scores, lengths):
            found += [*self._search(sequence), *[((), 0.0)] * self.num_candidates][: self.num_candidates]
        return *_ragged([labels for labels, _ in found]), np.array([p for _, p in found], scores.dtype)

    def _search(self, sequence: Array) -> list[tuple[Labels, float]]:
        """Each prefix has two probabilities: of the paths to it that end in a blank, and of the others."""
        paths: dict[Labels, list[float]] = {(): [1.0, 0.0]}
        beam, scale = list(paths), 1.0
        for step in sequence:
            likely = np.flatnonzero(step > np.float32(self.prune_threshold)).tolist() or range(len(step))
            paths = _extended(paths, beam, step.tolist(), list(likely))
            beam = sorted(paths, key=lambda labels: (-sum(paths[labels]), labels))[: self.beam_width]
            if best := sum(paths[beam[0]]):  # or a long sequence's probabilities would all round to 0
                paths = {labels: [p / best for p in pair] for labels, pair in paths.items()}
                scale *= best
        return [(labels, scale * sum(paths[labels])) for labels in beam]


def _extended(
    old: dict[Labels, list[float]], beam: list[Labels], p: list[float], classes: list[int]
) -> dict[Labels, list[float]]:
    new, kept = defaultdict[Labels, list[float]](lambda: [0.0, 0.0]), set(beam)
    for labels in beam:
        blank, other = old[labels]
        for c in classes:
            if c == 0:
                new[labels][0] += p[0] * (blank + other)
                continue
            longer, repeats = (*labels, c), labels[-1:] == (c,)
            new[longer][1] += p[c] * (blank if repeats else blank + other)
            if repeats:
                new[labels][1] += p[c] * other
            if longer in old and longer not in kept:  # it fell out of the beam, but its paths still count
                new[longer][0] += p[0] * sum(old[longer])
                new[longer][1] += p[c] * old[longer][1]
    return new


def _require_steps_of_classes(scores: Spec) -> None:
    require(scores.ndim == 2 and scores.shape[1], f"scores should be (steps, classes), got {scores.shape}")


@operator("scores transitions -> path")
class ViterbiPath(NoGradient):
    """The classes with the highest total of each step's score and the score from each class to the next."""

    chooses = True

    def infer(self, scores: Spec, transitions: Spec) -> Spec:
        _require_steps_of_classes(scores)
        require_shape("transitions", transitions, scores.shape[1:] * 2)
        return Spec(scores.shape[:1], INT32)

    def reference(self, scores: Array, transitions: Array) -> Array:
        best, came_from = wide(scores[0]), []
        for step in scores[1:]:
            totals = best[:, None] + transitions
            came_from.append(totals.argmax(0))
            best = totals.max(0) + step
        path = [best.argmax()]
        for sources in reversed(came_from):
            path.append(sources[path[-1]])
        return np.array(path[::-1])


@operator("scores path:int -> y")
class SwapBestPath(NoGradient):
    """In each row, swap the highest score with that of the path's class."""

    def infer(self, scores: Spec, path: Spec) -> Spec:
        _require_steps_of_classes(scores)
        require_shape("path", path, scores.shape[:1])
        return scores.like()

    def reference(self, scores: Array, path: Array) -> Array:
        require_in_range("path", path, scores.shape[1])
        y, rows, best = scores.copy(), np.arange(len(scores)), scores.argmax(1)
        y[rows, best], y[rows, path] = scores[rows, path], scores[rows, best]
        return y

import numpy as np
from helpers import normal, positive, spaced

from samples import sample


def samples(n):
    lengths, t = np.int32([4, 0, 2])[:n], np.int32([1])
    h, c, rows, steps = normal(1, n, 5), normal(1, n, 5, seed=1), normal(2 * n, 3), normal(4, n, 3)
    for arguments in ({}, {"drop_states": 1, "forget_bias": 0.5}):
        yield sample("LSTMUnit", h, c, normal(1, n, 20), lengths, t, outputs=2, **arguments)
        yield sample("GRUUnit", h, normal(1, n, 15), lengths, t, **arguments)
    yield sample("LSTMUnit", h, c, normal(1, n, 20), t, outputs=2, graded="y1", sequence_lengths=0)
    yield sample("GRUUnit", h, normal(1, n, 15), t, sequence_lengths=0)
    weights = normal(20, 3), normal(20, 5), normal(20), normal(20, seed=1)
    yield sample("InferenceLSTM", steps, h, c, *weights, outputs=3, differentiable=False)

    yield sample("AddPadding", rows, lengths, normal(3), normal(3, seed=1), outputs=2, end_padding_width=2)
    yield sample("AddPadding", rows, lengths, normal(3))
    yield sample("RemovePadding", normal(3 * n, 2), np.int32([4, 2, 3])[:n], outputs=2)
    yield sample("GatherPadding", normal(3 * n, 2), np.int32([4, 2, 3])[:n], outputs=2, differentiable=False)
    yield sample("PadEmptySamples", lengths, rows, outputs=2, differentiable=False)
    yield sample("PackSegments", lengths, rows, outputs=2, max_length=3)
    yield sample("UnpackSegments", lengths, normal(n, 5, 2))
    yield sample("UnpackRNNSequence", steps, lengths)
    yield sample("PackRNNSequence", rows, np.int32([4, 0, 2]) * (n > 0))
    yield sample("ReversePackedSegs", steps, lengths)
    yield sample("VariableLengthSequencePadding", steps, lengths)

    yield sample("Glu", normal(n, 4, 3), dim=1)
    yield sample("SinusoidPositionEncoding", lengths, embedding_size=5, differentiable=False)
    yield sample("FindDuplicateElements", np.int64([7, 7, 7])[:n], differentiable=False)
    yield sample("CTCGreedyDecoder", spaced(4, n, 3), lengths, outputs=2, differentiable=False)
    yield sample("CTCBeamSearchDecoder", positive(4, n, 3) / 4, lengths, outputs=3, differentiable=False)
    yield sample("ViterbiPath", spaced(n, 4), normal(4, 4), differentiable=False)
    yield sample("SwapBestPath", spaced(n, 5), lengths, differentiable=False)

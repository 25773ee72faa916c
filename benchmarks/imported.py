"""Time published ONNX models in recaffe and in ONNX Runtime, and say how far their outputs agree.

    python benchmarks/imported.py --minilm model_quantized.onnx --piper en_US-ljspeech-medium.onnx

The files are in Hugging Face's Xenova/all-MiniLM-L6-v2 and rhasspy/piper-voices. Each call has seeded tokens
of another length, as in real use. A figure is the mean over those calls, in the best of interleaved rounds.
"""

import argparse
import functools
import time

import numpy as np
import onnxruntime

from recaffe.operators.cpu import set_thread_count
from recaffe.runtime import Model


def sentences(rng, length, batch=1):
    ids = rng.integers(1000, 20000, (batch, length))
    ids[:, 0], ids[:, -1] = 101, 102
    return dict(input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))


def phonemes(rng, length):
    """Between a start and an end, with a pause after each. The noise is 0."""
    ids = rng.integers(14, 60, (1, length))
    ids[0, 1::2], ids[0, 0], ids[0, -1] = 0, 1, 2
    return dict(input=ids, input_lengths=np.int64([length]), scales=np.float32([0, 1, 0]))


def cosine(pairs):
    pooled = [np.concatenate([y.mean(1) for y in side]) for side in zip(*pairs)]
    a, b = (y / np.linalg.norm(y, axis=1, keepdims=True) for y in pooled)
    return f"cosine {(a * b).sum(1).mean():.3f}, least {(a * b).sum(1).min():.3f}"


def error(pairs):
    return f"off by {max(abs(got - want).max() / abs(want).max() for got, want in pairs):.0e}"


JOBS = {
    "MiniLM, 12 to 19 tokens": ("minilm", sentences, range(12, 20), cosine),
    "MiniLM, 121 to 128 tokens": ("minilm", sentences, range(121, 129), cosine),
    "MiniLM, 8 texts of 57 to 64": ("minilm", functools.partial(sentences, batch=8), range(57, 65), cosine),
    "Piper, 71 to 91 tokens": ("piper", phonemes, range(71, 92, 4), error),
}


def in_recaffe(path):
    model = Model(path)
    return lambda feeds: next(iter(model.run(feeds).values()))


def in_peer(path, threads, optimized=True):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    if not optimized:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, settings)
    return lambda feeds: session.run(None, feeds)[0]


def milliseconds(run, inputs):
    time.sleep(0.1)  # until the other runtime's threads stop spinning
    start = time.perf_counter()
    for feeds in inputs:
        run(feeds)
    return 1e3 * (time.perf_counter() - start) / len(inputs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("minilm", "piper"):
        parser.add_argument(f"--{name}", metavar="FILE", required=True)
    for name, default in (("threads", 2), ("rounds", 9)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    set_thread_count(options.threads)
    print("| ms | recaffe | onnxruntime | ratio | recaffe's outputs | Unoptimized onnxruntime's |")
    print("|---|--:|--:|--:|---|---|")
    for name, (model, make, lengths, agreement) in JOBS.items():
        path, rng = getattr(options, model), np.random.default_rng(0)
        runs, inputs = (in_recaffe(path), in_peer(path, options.threads)), [make(rng, n) for n in lengths]
        others = runs[0], in_peer(path, options.threads, optimized=False)
        found = [agreement([(run(feeds), runs[1](feeds)) for feeds in inputs]) for run in others]
        ours, peer = np.min([[milliseconds(run, inputs) for run in runs] for _ in range(options.rounds)], 0)
        print(f"| {name} | {ours:.3g} | {peer:.3g} | {peer / ours:.2f} | {' | '.join(found)} |", flush=True)


if __name__ == "__main__":
    main()

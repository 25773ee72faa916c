"""The digest that tells apart jobs that would give a file different results."""

import argparse
import functools
import hashlib
import json
import os
import re
import warnings

import numpy as np

from recaffe.proto.atomic_write import file_errors
from recaffe.proto.errors import optional_module
from recaffe.proto.files import read_file
from recaffe.runtime.cli import feeds
from recaffe.runtime.jobs import Job, Journal
from recaffe.runtime.loading import ModelFiles, is_onnx
from recaffe.runtime.tools.inspection import Inspection


def open_journal(options: argparse.Namespace, model: ModelFiles, job: Job) -> Journal:
    @functools.cache
    def accepts(key: str) -> bool:
        if not re.fullmatch("[0-9a-f]{8}", key):
            return False
        if key == _short_digest(options, model, job):
            return True
        # It was taken after importing and decoding, which no longer give the same.
        if unknowable := bool(is_onnx(options.init) or options.encoding):
            doubt = "was begun by an earlier recaffe, so its model and settings cannot be checked"
            warnings.warn(f"{options.output} {doubt}; resuming", stacklevel=1)
        return unknowable

    return Journal(options.output, _digest(options, model, job), accepts)


def _digest(options: argparse.Namespace, model: ModelFiles, job: Job) -> str:
    """Of the files and the flags alone, so that it outlasts changes to recaffe."""
    nets = _onnx_files(options.init) if is_onnx(options.init) else [options.init, options.predict]
    paths = [*nets, *feeds.input_files(options)]
    is_piped = not all(map(os.path.isfile, paths))  # a pipe cannot be read again
    parts = [
        _short_digest(options, model, job) if is_piped else list(map(_file_digest, paths)),
        [feeds.split_input(text)[0] for text in options.input],
        [
            options.size,
            np.asarray(options.mean, float).tolist(),
            [*map(float, options.scale)],
            options.channels,
        ],
        [job.top, job.labels, job.input_name, options.fetch],
    ]
    # Later options count only when they are used, so that stored digests still hold.
    parts += [flag for flag in ("alpha", "nhwc", "uint8") if getattr(options, flag)]
    parts += [hashlib.sha256(plugin.source).hexdigest() for plugin in options.plugins]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _file_digest(path: str) -> str:
    with file_errors("read", path), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _onnx_files(path: str) -> list[str]:
    """The model, and the files that hold its external data."""
    data = read_file(path) if os.path.isfile(path) else b""
    graph = optional_module("onnx", "onnx").ModelProto.FromString(data).graph
    tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
    names = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [path, *(os.path.join(os.path.dirname(path), name) for name in sorted(names))]


def _short_digest(options: argparse.Namespace, model: ModelFiles, job: Job) -> str:
    """Of what was loaded. Stored journals have it, so its text must not change."""
    size, mean, scale, channels = job.images.size, job.images.mean, job.images.scale, job.images.channels
    mean = mean if isinstance(mean, tuple) else mean.tolist()  # an array's text leaves values out
    images = f"ImageSettings({size=}, {mean=}, {scale=}, {channels=})"
    outputs = [*Inspection(model).outputs, *options.fetch]
    digest = hashlib.sha256(f"({images}, {job.top}, {job.labels}, {job.input_name!r}, {outputs})".encode())
    for net in filter(None, (model.init, model.predict)):
        digest.update(net.SerializeToString(deterministic=True))
    for name, array in job.fixed:
        digest.update(repr((name, array.shape)).encode() + array.tobytes())
    return digest.hexdigest()[:8]

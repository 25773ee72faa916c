"""Sending a job to a Dask cluster. Files travel with their tasks, so workers need no shared disk."""

import contextlib
import itertools
import queue
import uuid
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from recaffe.proto import RecaffeError
from recaffe.proto.errors import optional_module
from recaffe.runtime.jobs.job import File, Job, Record, batches
from recaffe.runtime.plugins import Plugin

distributed = optional_module("distributed", "dask")

_PATIENCE_S = 2


class _Resident(distributed.WorkerPlugin):  # type: ignore[name-defined, misc]
    """Each worker unpickles this once, which loads the model. So do workers that join or restart later."""

    def __init__(self, job: Job, plugins: Sequence[Plugin]) -> None:
        self.plugins, self.job = plugins, job  # in the order in which they are unpickled


def _run_batch(name: str, files: Sequence[File]) -> list[Record]:
    job: Job = distributed.get_worker().plugins[name].job
    return job.run_batch(files)


def run_on_cluster(
    job: Job, paths: Sequence[str], batch: int, scheduler: str, plugins: Sequence[Plugin] = ()
) -> Iterator[Record]:
    """A record for each file, as they finish. Dask gives a lost worker's tasks to another."""
    try:
        client = distributed.Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise RecaffeError(f"cannot reach a Dask scheduler at {scheduler}: {error}") from None
    name = f"recaffe-{uuid.uuid4().hex}"
    with client:
        try:
            client.register_plugin(_Resident(job, plugins), name=name)
        except Exception as error:  # whatever the scheduler or a worker raised
            raise RecaffeError(
                f"the cluster cannot load the model; its scheduler and workers need recaffe: {error!r}"
            ) from None
        try:
            yield from _gather(client, name, batches(paths, batch))
        except Exception as error:  # Dask's errors share no base class
            raise RecaffeError(f"the cluster failed; run again to resume: {error!r}") from None
        finally:
            with contextlib.suppress(Exception):  # a dead worker or scheduler cannot answer, and need not
                client.unregister_worker_plugin(name)


def _next_finished(client: Any, finished: queue.SimpleQueue[Any]) -> Any:
    """A cluster may start its workers late, so having none is no error."""
    while True:
        with contextlib.suppress(queue.Empty):
            return finished.get(timeout=_PATIENCE_S)
        if not client.nthreads():
            address = client.scheduler.address
            warnings.warn(f"the cluster has no workers; waiting for one: dask worker {address}", stacklevel=1)
            return finished.get()


def _gather(client: Any, name: str, waiting: Iterator[list[File]]) -> Iterator[Record]:
    """A few batches are in flight for each thread, so that memory does not grow with the job."""
    running: dict[Any, list[str]] = {}
    finished = queue.SimpleQueue[Any]()  # `distributed.wait` would use the default client, which is not ours
    while True:
        room = 3 * max(1, sum(client.nthreads().values())) - len(running)
        for files in itertools.islice(waiting, max(room, 0)):
            future = client.submit(_run_batch, name, files, pure=False)
            running[future] = [path for path, _ in files]
            future.add_done_callback(finished.put)
        if not running:
            return
        future = _next_finished(client, finished)
        paths = running.pop(future)
        try:
            yield from future.result()
        except distributed.KilledWorker:
            yield from ({"input": path, "error": "every worker that tried it died"} for path in paths)

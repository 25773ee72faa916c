"""Threads that call a function over and over, such as one that feeds a queue."""

import atexit
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

__all__ = [
    "GlobalWorkerCoordinator",
    "Metrics",
    "State",
    "Worker",
    "WorkerCoordinator",
    "global_coordinator",
    "init_workers",
    "run_worker",
]

log = logging.getLogger("parallel_workers")
LOG_INT_SECS = 60
_PATIENCE = 5  # seconds, for a worker to return once it is stopped


class Metrics:
    """Totals, which go to each external logger's `log` every minute."""

    def __init__(self, external_loggers: Sequence[Any] | None) -> None:
        self._loggers, self._lock = external_loggers or (), threading.RLock()
        self.reset_metrics()

    def reset_metrics(self) -> None:
        self._totals: Any = Counter()
        self._since = time.monotonic()

    def put_metric(self, key: str, value: float, count: bool = True) -> None:
        with self._lock:
            self._totals.update({key: value, f"{key}_count": 1} if count else {key: value})
            if time.monotonic() - self._since >= LOG_INT_SECS:
                self.log_metrics()
                self.reset_metrics()

    def log_metrics(self) -> None:
        for logger in self._loggers:
            logger.log(dict(self._totals))


class State:
    """What a coordinator's workers share."""

    def start(self) -> None:
        """Before they start."""

    def stop(self) -> None:
        """Wake those that wait."""

    def cleanup(self) -> None:
        """After they have ended."""


class WorkerCoordinator:
    """One group of workers. An error in any stops them all."""

    def __init__(
        self,
        worker_name: str,
        worker_ids: list[int],
        init_fun: Callable[..., Any] | None,
        state: State | None = None,
        shutdown_fun: Callable[[], Any] | None = None,
    ) -> None:
        self._worker_name, self._worker_ids, self._init_fun = worker_name, worker_ids, init_fun
        self._state, self._shutdown_fun = state or State(), shutdown_fun
        self._workers: list[threading.Thread] = []
        self._active, self._started = True, False
        self._lock = threading.Lock()

    def is_active(self) -> bool:
        return self._active

    def get_worker_ids(self) -> list[int]:
        return self._worker_ids

    def init(self, global_coordinator: "GlobalWorkerCoordinator") -> None:
        if self._init_fun and not self._started:
            self._init_fun(self, global_coordinator)

    def _add_thread(self, target: Callable[..., Any], *args: Any) -> None:
        self._workers.append(threading.Thread(target=target, args=args, name=self._worker_name, daemon=True))

    def _start(self) -> None:
        if not self._started:
            self._started = True
            self._state.start()
            for thread in self._workers:
                thread.start()

    def _stop(self) -> None:
        with self._lock:
            was_active, self._active = self._active, False
        if was_active:
            self._state.stop()
            if self._shutdown_fun and self._started:
                self._shutdown_fun()

    def _wait_finish(self) -> bool:
        others = [
            each for each in self._workers if each is not threading.current_thread() and each.is_alive()
        ]
        for thread in others:
            thread.join(_PATIENCE)
        if has_ended := not any(thread.is_alive() for thread in others):
            self._state.cleanup()
        return has_ended


class Worker:
    def __init__(
        self,
        coordinator: WorkerCoordinator,
        worker_id: int,
        worker_fun: Callable[..., Any] | None = None,
        metrics: Metrics | None = None,
    ) -> None:
        self._coordinator, self._worker_id, self._metrics = coordinator, worker_id, metrics
        self._worker_fun: Any = worker_fun

    def start(self) -> None:
        self._began = time.monotonic()

    def run(self) -> None:
        self._worker_fun(self._worker_id)

    def finish(self) -> None:
        if self._metrics:
            self._metrics.put_metric("worker_time", time.monotonic() - self._began)

    def handle_exception(self, e: Exception) -> None:
        log.error("a worker of %r has failed, so all are stopped", self._coordinator._worker_name, exc_info=e)
        self._coordinator._stop()


def run_worker(coordinator: WorkerCoordinator, worker: Worker) -> None:
    while coordinator.is_active():
        try:
            worker.start()
            worker.run()
            worker.finish()
        except Exception as error:
            worker.handle_exception(error)


class GlobalWorkerCoordinator:
    """Starts and stops all groups of workers. They are stopped when the process ends, too."""

    def __init__(self) -> None:
        self._coordinators: list[WorkerCoordinator] = []
        self._fetcher_id_seq = 0
        atexit.register(self.stop)

    def add(self, coordinator: WorkerCoordinator) -> None:
        self._coordinators.append(coordinator)

    def get_new_worker_id(self) -> int:
        self._fetcher_id_seq += 1
        return self._fetcher_id_seq - 1

    def get_worker_ids(self) -> list[int]:
        return list(range(self._fetcher_id_seq))

    def start(self) -> None:
        for coordinator in self._coordinators:
            coordinator.init(self)
        for coordinator in self._coordinators:
            coordinator._start()

    def stop(self) -> bool:
        """Says whether all workers have ended."""
        return self._stop(self._coordinators)

    def stop_coordinator(self, worker_name: str) -> None:
        self._stop([each for each in self._coordinators if each._worker_name == worker_name])

    def _stop(self, chosen: list[WorkerCoordinator]) -> bool:
        self._coordinators = [each for each in self._coordinators if each not in chosen]
        for coordinator in chosen:
            coordinator._stop()
        return False not in [coordinator._wait_finish() for coordinator in chosen]


global_coordinator = GlobalWorkerCoordinator()


def init_workers(
    worker_fun: Callable[[int], Any],
    num_worker_threads: int = 2,
    worker_name: str = "train",
    init_fun: Callable[..., Any] | None = None,
    external_loggers: Sequence[Any] | None = None,
    shutdown_fun: Callable[[], Any] | None = None,
) -> GlobalWorkerCoordinator:
    """Threads that call `worker_fun(worker_id)` from the coordinator's `start` until its `stop`."""
    ids, metrics = (
        [global_coordinator.get_new_worker_id() for _ in range(num_worker_threads)],
        Metrics(external_loggers),
    )
    coordinator = WorkerCoordinator(worker_name, ids, init_fun, shutdown_fun=shutdown_fun)
    for worker_id in ids:
        coordinator._add_thread(run_worker, coordinator, Worker(coordinator, worker_id, worker_fun, metrics))
    global_coordinator.add(coordinator)
    return global_coordinator

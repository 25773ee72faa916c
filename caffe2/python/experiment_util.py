"""Logging a training run to a file of comma-separated values."""

import logging
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any

__all__ = ["ExternalLogger", "ModelTrainerLog"]


class ExternalLogger:
    """Is told all that a ModelTrainerLog is."""

    def set_runtime_args(self, runtime_args: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def log(self, log_dict: Mapping[str, Any]) -> None:
        raise NotImplementedError


class ModelTrainerLog:
    """Writes EXPNAME_DATE_TIME.log in the current folder."""

    def __init__(
        self, expname: str, runtime_args: Any, external_loggers: Sequence[ExternalLogger] | None = None
    ) -> None:
        self.experiment_id = f"{expname}_{time.strftime('%Y%m%d_%H%M%S')}"
        self.filename, self.external_loggers = f"{self.experiment_id}.log", external_loggers or []
        self.start_time = self.last_time = time.time()
        self.last_input_count, self.headers = 0, list[str]()
        self.logstr(f"# {runtime_args}")
        for logger in self.external_loggers:
            given = runtime_args if isinstance(runtime_args, dict) else vars(runtime_args)
            logger.set_runtime_args(
                {**given, "experiment_id": self.experiment_id, "hostname": socket.gethostname()}
            )

    def logstr(self, str: str) -> None:
        with open(self.filename, "a", encoding="utf-8") as file:
            print(str, file=file)
        logging.getLogger("experiment_logger").info(str)

    def log(self, input_count: int, batch_count: int, additional_values: Mapping[str, Any]) -> None:
        now = time.time()
        seconds, inputs = now - self.last_time, input_count - self.last_input_count
        self.last_time, self.last_input_count = now, input_count
        row = {
            "time_spent": seconds,
            "cumulative_time_spent": now - self.start_time,
            "input_count": inputs,
            "cumulative_input_count": input_count,
            "cumulative_batch_count": batch_count,
            "inputs_per_sec": inputs / seconds if seconds > 0 else 0.0,
            **dict(sorted(additional_values.items())),
        }
        if not self.headers:
            self.headers = list(row)
            self.logstr(",".join(row))
        self.logstr(",".join(map(format, row.values())))
        for logger in self.external_loggers:
            logger.log(row)

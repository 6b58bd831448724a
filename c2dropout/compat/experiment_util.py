"""A training run's log: a file of comma-separated rows, which other loggers may get too."""

import logging
import platform
import time
from collections.abc import Iterable, Mapping
from typing import Any

__all__ = ["ExternalLogger", "ModelTrainerLog"]

_logger = logging.getLogger("experiment_logger")


class ExternalLogger:
    """The base of another place for a ModelTrainerLog's rows."""

    def set_runtime_args(self, runtime_args: dict[str, Any]) -> None:
        """Is called once, with the run's settings, `experiment_id` and `hostname`."""
        raise NotImplementedError(f"{type(self).__name__} must define set_runtime_args")

    def log(self, log_dict: dict[str, Any]) -> None:
        """Is called with each row."""
        raise NotImplementedError(f"{type(self).__name__} must define log")


class ModelTrainerLog:
    """Writes `<expname>_<date>_<time>.log` in the current folder. `runtime_args` is a dict or argparse's result."""

    def __init__(
        self, expname: str, runtime_args: Any, external_loggers: Iterable[ExternalLogger] | None = None
    ) -> None:
        self.experiment_id = f"{expname}_{time.strftime('%Y%m%d_%H%M%S')}"
        self.filename, self.external_loggers = f"{self.experiment_id}.log", list(external_loggers or ())
        self.headers: list[str] | None = None
        self.start_time = self.last_time = time.time()
        self.last_input_count = 0
        self.logstr(f"# {runtime_args}")
        for other in self.external_loggers:
            settings = runtime_args if isinstance(runtime_args, Mapping) else vars(runtime_args)
            other.set_runtime_args({**settings, "experiment_id": self.experiment_id, "hostname": platform.node()})

    def logstr(self, str: str) -> None:
        """Adds a line of text."""
        with open(self.filename, "a") as file:
            print(str, file=file)
        _logger.info(str)

    def log(self, input_count: int, batch_count: int, additional_values: Mapping[str, Any]) -> None:
        """Adds a row of times and these values. The two counts are totals since the run began."""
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
        if self.headers is None:
            self.headers = list(row)
            self.logstr(",".join(row))
        self.logstr(",".join(map(str, row.values())))
        for other in self.external_loggers:
            try:
                other.log(row)
            except Exception:  # Training is worth more than a copy of its log.
                _logger.warning("%s could not log a row", type(other).__name__, exc_info=True)

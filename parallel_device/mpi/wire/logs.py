"""Log records of device code, which reach the host's handlers as they would from a thread."""

import contextlib
import copy
import logging
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, cast

import loguru

from device_thread import checks

loguru.logger.enable(__name__)  # the library's own records are off, but these are the user's


class _Logger(NamedTuple):
    level: int
    propagate: bool
    disabled: bool
    has_handlers: bool


_UNTOUCHED = _Logger(logging.NOTSET, True, False, False)
LogSettings: TypeAlias = tuple[int, dict[str, _Logger]]
"""The level of `logging.disable`, and the loggers that somebody has configured, by name."""
NO_SETTINGS: LogSettings = logging.NOTSET, {}


def settings() -> LogSettings:
    """On the host, its own."""
    found = {}
    for logger in logging.root, *list(logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger) and (
            logger.level or logger.handlers or logger.disabled or not logger.propagate
        ):
            has_handlers = any(type(each) is not logging.NullHandler for each in logger.handlers)
            found[logger.name] = _Logger(
                logger.level, logger.propagate, logger.disabled, has_handlers
            )
    return logging.root.manager.disable, found


def handle(name: str, shown_by: list[str], fields: dict[str, bytes]) -> None:
    """On the host, give a worker's record to one logger's handlers."""
    record = logging.makeLogRecord({})
    vars(record).update(_unpickled(fields))
    if logging.getLogger(record.name).filter(record):
        for handler in logging.getLogger(name).handlers:
            # A module that adds a handler when it is imported has done so in the worker too.
            if record.levelno >= handler.level and repr(handler) not in shown_by:
                handler.handle(record)


def handle_loguru(fields: dict[str, bytes]) -> None:
    """On the host, give a worker's record to loguru's sinks."""
    record = _unpickled(fields)
    patched = loguru.logger.patch(lambda own: cast(Any, own).update(record))
    patched.log(record["level"].no, "")


def forward_loguru(send: Callable[..., object]) -> None:
    """On a worker, replace loguru's sink with one that sends all records to the host's."""

    def sink(message: Any) -> None:
        # A traceback cannot travel, so it goes as the end of the text.
        record = message.record | {"message": message.removesuffix("\n"), "exception": None}
        send({key: _pickled(value) for key, value in record.items()})

    loguru.logger.remove()
    loguru.logger.add(sink, level=0, format="{message}")


class Mirror:
    """On a worker: the host's settings, with a forwarder wherever the host has handlers."""

    def __init__(self, send: Callable[..., object]) -> None:
        self._send = send
        self._last = NO_SETTINGS

    def follow(self, new: LogSettings) -> None:
        """Make the changes that the host has made since the last call."""
        (disabled_before, before), self._last = self._last, new
        disabled, loggers = new
        if disabled != disabled_before:
            logging.disable(disabled)
        for name in before.keys() | loggers.keys():
            if (wanted := loggers.get(name, _UNTOUCHED)) != before.get(name, _UNTOUCHED):
                logger = logging.getLogger(name)
                logger.setLevel(wanted.level)
                logger.propagate, logger.disabled = wanted.propagate, wanted.disabled
                logger.handlers = [each for each in logger.handlers if type(each) is not _Forwarder]
                if wanted.has_handlers:
                    logger.addHandler(_Forwarder(logger, self._send))


class _Forwarder(logging.Handler):
    def __init__(self, logger: logging.Logger, send: Callable[..., object]) -> None:
        super().__init__()
        self._logger = logger
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            record = copy.copy(record)
            self.format(record)  # which leaves `message` and `exc_text`
            record.msg, record.args, record.exc_info = record.message, None, None
            fields = {key: _pickled(value) for key, value in vars(record).items()}
            self._send(self._logger.name, list(map(repr, self._logger.handlers)), fields)
        except Exception:
            self.handleError(record)


def _pickled(value: Any) -> bytes:
    try:
        return pickle.dumps(value)
    except Exception:
        return pickle.dumps(checks.shown(value))


def _unpickled(fields: dict[str, bytes]) -> dict[str, Any]:
    found = {}
    for key, value in fields.items():
        with contextlib.suppress(Exception):  # an `extra` of a class that only the worker has
            found[key] = pickle.loads(value)
    return found

"""Holds back Ctrl-C and SIGTERM until the run has been saved."""

import signal
import threading
from typing import Any, Self


class Interruptions:
    """A first signal waits for `deliver`. A second one goes through at once."""

    def __init__(self, wanted: bool) -> None:
        self._wanted = wanted and threading.current_thread() is threading.main_thread()
        self._handlers: dict[int, Any] = {}
        self.pending: int | None = None

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM) if self._wanted else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._handlers[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if kind is None:
            self.deliver()

    def _receive(self, number: int, _: Any) -> None:
        again, self.pending = self.pending is not None, number
        if again:
            self.deliver()

    def deliver(self) -> None:
        """Does what the pending signal would have done."""
        number, self.pending = self.pending, None
        if number is None:
            return
        if not callable(self._handlers[number]):
            raise SystemExit(128 + number)
        self._handlers[number](number, None)

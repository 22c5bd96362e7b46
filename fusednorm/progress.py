"""Shows that a long phase is under way: on one line of a terminal, or in a few lines of a log."""

import sys
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

T = TypeVar("T")
# A log gets a line at the start, and then at most one for each quarter, this many seconds apart.
LOG_SECONDS, TERMINAL_SECONDS = 5.0, 0.2


class Progress:
    def __init__(self, phase: str, total: int, done: int = 0, is_shown: bool = True) -> None:
        self.phase, self.total, self.done, self.is_shown = phase, total, done, is_shown
        self.on_terminal = sys.stderr.isatty()
        self._show("")

    def _show(self, note: str) -> None:
        self.shown, self.shown_at = self.done, time.monotonic()
        text = f"{self.phase}: {self.done} of {self.total}{note and ', '}{note}"
        if self.is_shown:
            is_open = self.on_terminal and self.done < self.total
            erase = "\r\x1b[K" if self.on_terminal else ""
            print(erase + text, end="" if is_open else "\n", file=sys.stderr, flush=True)

    def advance(self, note: str = "") -> None:
        self.done += 1
        waited = time.monotonic() - self.shown_at
        if self.on_terminal:
            is_due = waited >= TERMINAL_SECONDS or self.done == self.total
        else:
            is_due = waited >= LOG_SECONDS and 4 * (self.done - self.shown) >= self.total
        if is_due:
            self._show(note)


def with_progress(items: Collection[T], phase: str, is_shown: bool = True) -> Iterator[T]:
    progress = Progress(phase, len(items), is_shown=is_shown)
    for item in items:
        yield item
        progress.advance()

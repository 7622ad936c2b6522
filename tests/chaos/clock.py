"""A redis-server whose own clock can be set, while the machine's is left alone. It needs `cc`."""

import itertools
import math
import shlex
import subprocess
import sys
import threading
import time
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

# The first midnight ends a month, and the second only a day.
DAYS = [date(2028, 2, 29) + timedelta(days) for days in range(3)]
_EPOCH, _DAY_S = date(1970, 1, 1), 86400


class _Setting(NamedTuple):
    """The offset took effect between these two of the machine's times."""

    began: float
    ended: float
    offset_s: int


def _offset_to(day, seconds):
    return (day - _EPOCH).days * _DAY_S + seconds - math.ceil(time.time())


class SettableClock:
    """`program` starts the server. The clock goes back and forth, but never to an earlier day."""

    def __init__(self, server_program, folder):
        library, self._file = Path(folder, "clock.so"), Path(folder, "clock-offset")
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        self._file.write_bytes(bytes(8))
        self._settings, self._lock = [], threading.Lock()
        self._noon_s = _offset_to(DAYS[0], _DAY_S // 2)
        self._set(self._noon_s)
        words = [f"LD_PRELOAD={library}", f"CLOCK_OFFSET={self._file}", server_program]
        self.program = Path(folder, "redis-server")
        self.program.write_text(f'#!/bin/sh\nexec env {shlex.join(words)} "$@"\n')
        self.program.chmod(0o755)

    def step(self, seconds):
        """Sets it wrong by that much, or right again if it is wrong."""
        with self._lock:
            self._set(self._noon_s + seconds * (self._settings[-1].offset_s == self._noon_s))

    def run_into(self, day):
        """Sets it to the last second before that day. Later steps are around that day's noon."""
        with self._lock:
            self._noon_s = _offset_to(day, _DAY_S // 2)
            self._set(_offset_to(day, 0))

    def set_to_highest(self):
        with self._lock:
            self._set(max(setting.offset_s for setting in self._settings))

    def days_between(self, began, ended):
        """The days that it may have shown between two of the machine's times."""
        first = [one for one in self._settings if one.ended <= began][-1]
        last = [one for one in self._settings if one.began <= ended][-1]
        numbers = (began + first.offset_s) // _DAY_S, (ended + last.offset_s) // _DAY_S
        return [day for day in DAYS if numbers[0] <= (day - _EPOCH).days <= numbers[1]]

    def today(self):
        return self.days_between(now := time.time(), now)[0]

    def jumped_ahead_between(self, began, ended):
        return any(
            new.offset_s > old.offset_s and began <= new.ended and new.began <= ended
            for old, new in itertools.pairwise(self._settings)
        )

    def _set(self, offset_s):
        began = time.time()
        with self._file.open("r+b") as file:
            file.write(offset_s.to_bytes(8, sys.byteorder, signed=True))
        self._settings.append(_Setting(began, time.time(), offset_s))

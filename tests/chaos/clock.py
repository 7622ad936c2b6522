"""A redis-server whose own clock can be set, while the machine's is left alone. It needs `cc`."""

import shlex
import subprocess
import sys
from pathlib import Path


class SettableClock:
    """`program` starts the server."""

    def __init__(self, server_program, folder):
        library, self._file = Path(folder, "clock.so"), Path(folder, "clock-offset")
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        self._file.write_bytes(bytes(8))
        self.offset_s = self.highest_s = 0
        words = [f"LD_PRELOAD={library}", f"CLOCK_OFFSET={self._file}", server_program]
        self.program = Path(folder, "redis-server")
        self.program.write_text(f'#!/bin/sh\nexec env {shlex.join(words)} "$@"\n')
        self.program.chmod(0o755)

    def set(self, offset_s):
        self.offset_s, self.highest_s = offset_s, max(offset_s, self.highest_s)
        with self._file.open("r+b") as file:
            file.write(offset_s.to_bytes(8, sys.byteorder, signed=True))

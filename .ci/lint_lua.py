"""Runs luacheck on every script, joined with its includes.

An include may define more than one script needs, so a top-level name there may go unused by a
script. It is an error if no script uses it, and so is every other warning.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from fairqueue._broker.scripts import script_names, script_parts  # noqa: E402

WARNING = re.compile(r".*?(\w+)\.lua:(\d+):\d+: (.*)")


def luacheck(sources: dict[str, str]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        for name, source in sources.items():
            Path(folder, f"{name}.lua").write_text(source, encoding="utf-8")
        command = ["luacheck", folder, "--config", ROOT / ".luacheckrc", "--formatter", "plain"]
        done = subprocess.run([*command, "--codes"], capture_output=True, text=True)
    if done.returncode > 2 or (done.returncode and not done.stdout):
        sys.exit(f"luacheck failed: {done.stdout}{done.stderr}")
    return done.stdout.splitlines()


def main() -> int:
    if not shutil.which("luacheck"):
        sys.exit("luacheck is not on the PATH; on Debian, install lua-check")
    parts = {name: script_parts(name) for name in script_names()}
    origins = {
        name: [(path, n + 1) for path, text in files.items() for n in range(text.count("\n") + 1)]
        for name, files in parts.items()
    }
    users = Counter(path for files in parts.values() for path in files)
    found = Counter()
    for line in luacheck({name: "\n".join(files.values()) for name, files in parts.items()}):
        name, number, text = WARNING.fullmatch(line).groups()
        found[(*origins[name][int(number) - 1], text)] += 1
    problems = [
        f"{path.relative_to(ROOT)}:{number}: {text}"
        for (path, number, text), scripts in sorted(found.items())
        if not text.startswith("(W211)") or scripts >= users[path]
    ]
    for path in (ROOT / "fairqueue").rglob("*.lua"):
        if path not in users:
            problems.append(f"{path.relative_to(ROOT)}: no script includes this file")
    print("\n".join(problems) or f"{len(parts)} Lua scripts are clean")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())

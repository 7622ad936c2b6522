"""The release that wrote layout 1, installed from this repository's history."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAYOUT_1 = "99f906b"


def is_in_history():
    probe = ["git", "-C", ROOT, "cat-file", "-e", f"{LAYOUT_1}^{{commit}}"]
    return subprocess.run(probe, capture_output=True).returncode == 0


def install(folder):
    """Returns the folder. A process runs that release if it is first on its PYTHONPATH."""
    with tempfile.TemporaryDirectory() as source:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", LAYOUT_1])
        subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
        offline = ["--no-deps", "--no-index", "--no-build-isolation"]
        command = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            *offline,
            "--target",
            folder,
            source,
        ]
        subprocess.run(command, check=True, capture_output=True)
    return folder

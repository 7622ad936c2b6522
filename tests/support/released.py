"""An earlier commit from the history, installed. By default it is the release of layout 1."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAYOUT_1 = "99f906b"


def is_in_history(commit=LAYOUT_1):
    probe = ["git", "-C", ROOT, "cat-file", "-e", f"{commit}^{{commit}}"]
    return subprocess.run(probe, capture_output=True).returncode == 0


def install(folder, commit=LAYOUT_1):
    """Returns the folder. A process runs that release if it is first on its PYTHONPATH."""
    with tempfile.TemporaryDirectory() as source:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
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

"""Installs fairqueue as a wheel and from a git URL, each in an empty folder outside the checkout.

Each follows the quick start's own commands, with only the Redis port changed, and runs the demo.
The wheel also serves the console.
"""

import os
import re
import subprocess
import sys
import tempfile
import urllib.request
import zipfile
from pathlib import Path

from fairqueue._broker.local import local_server

ROOT = Path(__file__).resolve().parents[1]
QUICK_START = (ROOT / "docs" / "quickstart.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", QUICK_START, re.DOTALL | re.MULTILINE)


def read_console(where):
    """Every section, and every file that it loads."""
    command = [".venv/bin/fairqueue", "-A", "tasks", "console", "--port", "0"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command, stdout=subprocess.PIPE, **where) as console:
        try:
            url = re.search(r"http\S+", console.stdout.readline())[0]
            first = opener.open(url, timeout=30).read().decode()
            links = set(re.findall(r'(?:href|src)="\./([^"#]+)', first))
            assert "tenant?id=importer" in links and len(links) > 12, first
            for link in links:
                assert opener.open(url + link, timeout=30).read(), link
            print(f"The console answered {len(links)} links.")
        finally:
            console.terminate()


def follow_quick_start(requirement, demo_options, *, has_console):
    install, start_worker, flood = blocks("sh")
    with tempfile.TemporaryDirectory() as folder, local_server() as server:
        where = {"cwd": folder, "env": os.environ | {"FAIRQUEUE": requirement}, "text": True}

        def run(script):
            done = subprocess.run(
                ["bash", "-ec", script], capture_output=True, timeout=300, **where
            )
            assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
            return done.stdout

        run(install)
        Path(folder, "fairqueue.toml").write_text(*blocks("toml"))
        for sample in blocks("python"):
            name = sample.split()[1]
            Path(folder, name).write_text(sample.replace("redis://localhost", server.url))
        script = start_worker.replace("celery -A", "exec celery -A")
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(["bash", "-ec", script], **quiet, **where) as worker:
            try:
                print(output := run(f". .venv/bin/activate\n{flood}"))
            finally:
                worker.terminate()
        for expected in ("429: tenant 'importer' is at its bound", "10 rows for acme", "QUEUED"):
            assert expected in output, expected
        if has_console:
            read_console(where)
        else:
            assert "fairqueue[console]" in run("! .venv/bin/fairqueue -A tasks console 2>&1")
        print(output := run(f".venv/bin/fairqueue demo {demo_options}"), flush=True)
        assert "stock" in output.lower()


def main():
    with tempfile.TemporaryDirectory() as folder:
        build = [sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT]
        subprocess.run(build, check=True, stdout=subprocess.DEVNULL)
        (wheel,) = Path(folder).glob("*.whl")
        names = zipfile.ZipFile(wheel).namelist()
        assert "fairqueue/py.typed" in names
        assert all(re.match(r"fairqueue(/|-.*dist-info/)", name) for name in names)
        follow_quick_start(f"{wheel}[console,demo]", "--embedded", has_console=True)
    follow_quick_start(f"git+{ROOT.as_uri()}", "", has_console=False)


if __name__ == "__main__":
    main()

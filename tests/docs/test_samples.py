"""Runs the samples in the README and the docs, against a real broker and real workers."""

import os
import re
import subprocess
import sys
import textwrap

import pytest

from fairqueue import Policy
from fairqueue._policy.source import read_policy
from tests.support.fleet import ROOT, Process

PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in sorted(ROOT.glob("docs/**/*.md"))
}
PAGES["README.md"] = (ROOT / "README.md").read_text()
# What a page takes as given, if it does not show its own `tasks.py`.
GIVEN = """
from celery import Celery
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from fastapi import FastAPI
from fairqueue import FairQueue
from fairqueue.web import WSGIMiddleware
settings.configure()
app = Celery(broker="redis://localhost", backend="redis://localhost")
fq, api = FairQueue(app), FastAPI()
"""
FILE = re.compile(r"# (\w+\.py)\n")


def samples(page, language):
    blocks = re.findall(rf"^( *)```{language}\n(.*?)^\1```", PAGES[page], re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(block) for _, block in blocks]


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page, "toml")])
def test_each_toml_sample_is_a_policy(page, tmp_path):
    for sample in samples(page, "toml"):
        (tmp_path / "policy.toml").write_text(sample)
        assert read_policy(tmp_path / "policy.toml") != Policy()


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page, "python")])
def test_each_pages_python_runs(page, server, tmp_path):
    def save(name, text):
        (tmp_path / name).write_text(text.replace("redis://localhost", server.url))

    files = {m[1]: text for text in samples(page, "python") if (m := FILE.match(text))}
    loose = [text for text in samples(page, "python") if not FILE.match(text)]
    for name, text in files.items():
        save(name, text)
    save("fairqueue.toml", "\n".join(samples(page, "toml")))
    save("page.py", "\n".join(["import tasks" if "tasks.py" in files else GIVEN, *loose]))
    tests = [name for name in files if name.startswith("test_")]
    scripts = [
        ["page.py"],
        *([name] for name in files if name not in ("tasks.py", "conftest.py", *tests)),
    ]
    env, fleet = os.environ | {"C_FORCE_ROOT": "1"}, None
    if "tasks.py" in files and ".get(" in PAGES[page]:
        command = [
            sys.executable,
            "-m",
            "fairqueue",
            "-A",
            "tasks",
            "fleet",
            "-c2",
            "--without-mingle",
        ]
        fleet = Process(command, env, tmp_path / "fleet.log")
    try:
        for arguments in scripts + [["-m", "pytest", name] for name in tests]:
            done = subprocess.run(
                [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stdout + done.stderr
    finally:
        if fleet:
            fleet.popen.terminate()
            assert fleet.popen.wait(60) in (0, -15), fleet.log

import re
import subprocess
import sys

from tests.support.fleet import ROOT

USAGE = """
from typing import Any
from fairqueue import FairQueue

fq = FairQueue(object())

@fq.task(tenant_from="account", cost=5, acks_late=True)
def export(account: str, rows: int) -> str: return account

@fq.task(bind=True)
def bound(self: Any, rows: int) -> int: return rows

@fq.task
def bare(rows: int) -> int: return rows

text: str = export("acme", 1)
export.delay("acme", rows=1).get()
export.apply_async(("acme", 1), tenant="other")
bound.delay(1)
export.delay("acme", "many")  # wrong
export.delay("acme")  # wrong
bound.delay("many")  # wrong
bare.si("many")  # wrong
number: int = export("acme", 1)  # wrong

async def view() -> None:
    (await export.adelay("acme", rows=1)).id
    await export.aapply_async(("acme", 1), block="5s")
    await bound.adelay(1)
    await export.adelay("acme", "many")  # wrong
    await bound.adelay()  # wrong
    export.adelay("acme", 1)  # wrong
"""


def test_a_decorated_task_keeps_its_argument_types(tmp_path):
    (tmp_path / "usage.py").write_text(USAGE)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "usage.py"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    flagged = {int(line) for line in re.findall(r"usage.py:(\d+): error", output)}
    assert flagged == {n for n, line in enumerate(USAGE.split("\n"), 1) if "# wrong" in line}, (
        output
    )

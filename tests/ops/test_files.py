import re
import shlex
import subprocess

import click
import yaml

from fairqueue._cli import main
from tests.ops.programs import OPS, ROOT, needs


def test_promtool_passes_the_rules(tmp_path):
    for words in (["check", "config", "prometheus.yml"], ["test", "rules", "alerts.test.yml"]):
        command = [needs("promtool"), *words]
        done = subprocess.run(command, cwd=OPS / "prometheus", capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_has_both_tests_and_a_runbook_entry():
    (group,) = yaml.safe_load((OPS / "prometheus/alerts.yml").read_text())["groups"]
    tests = yaml.safe_load((OPS / "prometheus/alerts.test.yml").read_text())["tests"]
    tested = {(c["alertname"], bool(c["exp_alerts"])) for t in tests for c in t["alert_rule_test"]}
    runbook = (ROOT / "docs/runbook.md").read_text()
    for rule in group["rules"]:
        name = rule["alert"]
        assert {(name, True), (name, False)} <= tested
        assert f"\n## {name}\n" in runbook
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"


def deployed_commands():
    services = yaml.safe_load((OPS / "compose/compose.yaml").read_text())["services"]
    yield from (service["command"] for service in services.values() if "build" in service)
    for manifest in yaml.safe_load_all((OPS / "kubernetes/fleet.yaml").read_text()):
        if manifest["kind"] == "Deployment":
            yield manifest["spec"]["template"]["spec"]["containers"][0]["args"]
    for unit in (OPS / "systemd").iterdir():
        yield shlex.split(re.search(r"ExecStart=\S+ -A tasks (.*)", unit.read_text())[1])


def test_the_deployments_run_commands_that_exist():
    commands = list(deployed_commands())
    assert len(commands) == 9
    for name, *words in commands:
        main.get_command(click.Context(main), name).make_context(name, words)


def test_compose_mounts_files_that_exist():
    services = yaml.safe_load((OPS / "compose/compose.yaml").read_text())["services"]
    sources = {mount.split(":")[0] for it in services.values() for mount in it["volumes"]}
    assert [s for s in sources - {"redis"} if not (OPS / "compose" / s).exists()] == []

import json

import pytest
from click.testing import CliRunner

from fairqueue._cli import main
from tests.support.servers import PROGRAM


@pytest.fixture
def command(tmp_path):
    def command(rows, *policies, slots=1, options=("--json",)):
        trace = tmp_path / "trace.csv"
        if rows:
            header = "arrival_s,tenant,duration_s,cost,deadline_s,queue,member"
            trace.write_text("\n".join([header, *rows]))
        words = ["simulate", str(trace), "--slots", str(slots), *options]
        for number, policy in enumerate(policies):
            (tmp_path / f"p{number}.toml").write_text(policy)
            words += ["--policy", str(tmp_path / f"p{number}.toml")]
        done = CliRunner().invoke(main, words + ([] if PROGRAM else ["--embedded"]))
        assert done.exit_code == 0, (done.output, done.exception)
        return done

    return command


@pytest.fixture
def runs(command):
    return lambda *args, **options: json.loads(command(*args, **options).stdout)["runs"]


@pytest.fixture
def simulate(runs):
    return lambda *args, **options: [run["tenants"] for run in runs(*args, **options)]

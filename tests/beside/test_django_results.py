"""Reports reach django-celery-results, once each, though its database fails."""

import contextlib
import sqlite3

import pytest

from tests.support.waiting import wait_for

pytest.importorskip("django_celery_results")


def stored_states(fleet):
    with contextlib.closing(sqlite3.connect(fleet.folder / "results.db")) as database:
        rows = database.execute("SELECT task_id, status FROM django_celery_results_taskresult")
        return dict(rows)


@pytest.mark.parametrize("stays_down", [False, True])
def test_every_report_is_stored_once_though_the_connection_is_lost(fleet, monkeypatch, stays_down):
    tasks = fleet.setup(backend=False, options={"errback": {"ignore_result": True}})

    def send_expired():
        options = {"countdown": 60, "expires": 30, "link_error": tasks.errback.s()}
        return tasks.work.apply_async(("acme",), **options).id

    ids = [send_expired() for _ in range(5)]
    (fleet.folder / "drop").write_text(ids[2])
    if stays_down:
        (fleet.folder / "down").touch()
    with monkeypatch.context() as patch:
        patch.setenv("DJANGO_SETTINGS_MODULE", "tests.support.django_results")
        assert fleet.spawn("-m", "django", "migrate").popen.wait(60) == 0
        worker = fleet.worker(slots=1, backend="django-db")
    wait_for((fleet.folder / "failures").exists)
    if stays_down:
        wait_for(lambda: len((fleet.folder / "failures").read_text()) > 6)
        assert "The reports thread failed" in worker.log
        (fleet.folder / "down").unlink()
    ids.append(send_expired())
    wait_for(lambda: stored_states(fleet) == dict.fromkeys(ids, "REVOKED"))
    fleet.starts(len(ids), task="errback")
    fleet.drained()
    assert sorted(row["args"] for row in fleet.starts()) == sorted(repr([one]) for one in ids)

"""A real Prometheus, with the shipped rules, scrapes the real exporter."""

import contextlib
import json
from urllib.parse import urlencode, urlsplit

import pytest
import yaml

from fairqueue._broker.local import free_port
from tests.ops.programs import OPS, fetch, metrics_url, needs
from tests.support.fleet import APP, Process
from tests.support.waiting import wait_for


class Prometheus:
    def __init__(self, fleet, target):
        # Only the waits are shortened: the expressions are the shipped ones.
        rules = yaml.safe_load((OPS / "prometheus/alerts.yml").read_text())
        for rule in rules["groups"][0]["rules"]:
            rule["for"] = "1s"
        config = yaml.safe_load((OPS / "prometheus/prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "500ms"}
        config["scrape_configs"][0]["static_configs"] = [{"targets": [target]}]
        (fleet.folder / "alerts.yml").write_text(yaml.dump(rules))
        (fleet.folder / "prometheus.yml").write_text(yaml.dump(config))
        self.address = f"127.0.0.1:{free_port()}"
        command = [needs("prometheus"), f"--web.listen-address={self.address}"]
        command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        fleet.processes.append(Process(command, None, fleet.folder / "prometheus.log"))

    def query(self, text):
        with contextlib.suppress(OSError):
            reply = fetch(f"http://{self.address}/api/v1/query?{urlencode({'query': text})}")
            return json.loads(reply)["data"]["result"]
        return None

    def firing(self):
        alerts = self.query('ALERTS{alertstate="firing"}')
        return None if alerts is None else {alert["metric"]["alertname"] for alert in alerts}

    def value(self, text):
        (series,) = wait_for(lambda: self.query(text), what=text)
        return float(series["value"][1])


def dashboard_queries():
    dashboard = json.loads((OPS / "grafana/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            series, _, label = variable["query"].removeprefix("label_values(").rpartition(", ")
            queries.append(f"count by ({label[:-1]}) ({series}) unless on ({label[:-1]}) vector(1)")
    for query in queries:
        query = query.replace("$job", "fairqueue").replace("$queue", ".*")
        yield query.replace("$__rate_interval", "1m")


@pytest.mark.real_redis
def test_the_age_alert_the_dashboard_and_the_scaler(fleet):
    needs("prometheus")
    tasks = fleet.setup(
        {"queues": {"celery": {"alert_age": 1}}, "resources": {"llm": {"limit": 2}}}
    )
    exporter = fleet.spawn("-m", "fairqueue", "-A", APP, "exporter", "--port", "0")
    worker = fleet.worker(slots=1, wait=False)
    prometheus = Prometheus(fleet, urlsplit(metrics_url(exporter)).netloc)
    worker.wait_until_ready()
    tasks.ask.delay("acme", 0.1).get(30)
    worker.stop()

    tasks.work.delay("acme")
    wait_for(lambda: prometheus.firing() == {"FairqueueLate", "FairqueueNoWorker"}, 60)
    for query in dashboard_queries():
        wait_for(lambda query=query: prometheus.query(query), what=query)
    triggers = yaml.safe_load((OPS / "kubernetes/keda.yaml").read_text())["spec"]["triggers"]
    age, busy = (prometheus.value(trigger["metadata"]["query"]) for trigger in triggers)
    assert age > 1 and busy >= 0
    assert fleet.redis.llen("celery") == 0
    assert prometheus.value('max(fairqueue_queued_tasks{queue="celery"})') == 1

    fleet.worker(slots=1)
    wait_for(lambda: prometheus.firing() == set(), 60)
    assert exporter.stop() == 0
    wait_for(lambda: prometheus.firing() == {"FairqueueExporterDown"}, 60)

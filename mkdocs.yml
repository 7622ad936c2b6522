site_name: fairqueue
site_description: Fair scheduling, bounded queues and overload control for Celery on Redis
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - quickstart.md
  - How-to:
      - how-to/plans.md
      - how-to/usage.md
      - how-to/web.md
      - how-to/console.md
      - how-to/alerts.md
      - how-to/live-control.md
      - how-to/single-tasks.md
      - how-to/patient.md
      - how-to/fan-out.md
      - how-to/downstream.md
      - how-to/webhooks.md
      - how-to/debounce.md
      - how-to/llm.md
      - how-to/adopt.md
      - how-to/brokers.md
      - how-to/upgrade.md
      - how-to/move.md
      - how-to/beside.md
      - how-to/sizing.md
      - how-to/simulate.md
      - how-to/testing.md
      - runbook.md
  - Explanation:
      - explanation/scheduler.md
      - explanation/guarantees.md
  - Reference:
      - reference/policy.md
      - reference/api.md
      - reference/web.md
      - reference/cli.md
      - reference/metrics.md
      - reference/compatibility.md
      - reference/redis.md
      - reference/benchmarks.md

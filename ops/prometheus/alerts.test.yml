# promtool test rules alerts.test.yml
rule_files:
  - alerts.yml
evaluation_interval: 1m
tests:

  - name: FairqueueLate fires when many tenants are late
    interval: 1m
    input_series:
      - series: fairqueue_oldest_age_seconds{job="fairqueue",queue="celery"}
        values: 90+60x30
      - series: fairqueue_late{job="fairqueue",queue="celery",cause="many_tenants"}
        values: 1x30
    alert_rule_test:
      - alertname: FairqueueLate
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: page, job: fairqueue, queue: celery}
            exp_annotations:
              summary: Queue celery is late for several tenants or for one with its own alert_age, or is not moving.
              runbook: docs/runbook.md#fairqueuelate

  - name: FairqueueLate fires once for two exporters, and across a change of cause
    interval: 1m
    input_series:
      - series: fairqueue_oldest_age_seconds{job="fairqueue",queue="celery",instance="a"}
        values: 90+60x30
      - series: fairqueue_oldest_age_seconds{job="fairqueue",queue="celery",instance="b"}
        values: 90+60x30
      - series: fairqueue_late{job="fairqueue",queue="celery",cause="stalled"}
        values: 1 1 0
      - series: fairqueue_late{job="fairqueue",queue="celery",cause="no_worker"}
        values: 0 0 1
    alert_rule_test:
      - alertname: FairqueueLate
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: page, job: fairqueue, queue: celery}
            exp_annotations:
              summary: Queue celery is late for several tenants or for one with its own alert_age, or is not moving.
              runbook: docs/runbook.md#fairqueuelate

  - name: FairqueueLate is silent for one tenant's flood
    interval: 1m
    input_series:
      - series: fairqueue_oldest_age_seconds{job="fairqueue",queue="celery"}
        values: 90+60x30
      - series: fairqueue_late{job="fairqueue",queue="celery",cause="one_tenant"}
        values: 1x30
      - series: fairqueue_late{job="fairqueue",queue="celery",cause="stalled"}
        values: 0x30
    alert_rule_test:
      - alertname: FairqueueLate
        eval_time: 20m
        exp_alerts: []

  - name: FairqueueLate fires for one tenant that is past its own alert_age
    interval: 1m
    input_series:
      - series: fairqueue_oldest_age_seconds{job="fairqueue",queue="celery"}
        values: 90+60x30
      - series: fairqueue_late{job="fairqueue",queue="celery",cause="own_alert_age"}
        values: 1x30
    alert_rule_test:
      - alertname: FairqueueLate
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: page, job: fairqueue, queue: celery}
            exp_annotations:
              summary: Queue celery is late for several tenants or for one with its own alert_age, or is not moving.
              runbook: docs/runbook.md#fairqueuelate

  - name: FairqueueLate fires while a second tenant goes in and out of lateness
    interval: 1m
    input_series:
      - series: fairqueue_oldest_age_seconds{job="fairqueue",queue="celery"}
        values: 90+60x30
      - series: fairqueue_late{job="fairqueue",queue="celery",cause="own_alert_age"}
        values: 1 0 1
      - series: fairqueue_late{job="fairqueue",queue="celery",cause="many_tenants"}
        values: 0 1 0
    alert_rule_test:
      - alertname: FairqueueLate
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: page, job: fairqueue, queue: celery}
            exp_annotations:
              summary: Queue celery is late for several tenants or for one with its own alert_age, or is not moving.
              runbook: docs/runbook.md#fairqueuelate

  - name: FairqueueLate is silent for old work that is never late
    interval: 1m
    input_series:
      - series: fairqueue_oldest_age_seconds{job="fairqueue",queue="celery"}
        values: 90+60x30
      - series: fairqueue_alert_age_seconds{job="fairqueue",queue="celery"}
        values: 60x30
      - series: fairqueue_late{job="fairqueue",queue="celery",cause="own_alert_age"}
        values: 0x30
    alert_rule_test:
      - alertname: FairqueueLate
        eval_time: 20m
        exp_alerts: []

  - name: FairqueueTenantLate fires, and names the tenant
    interval: 1m
    input_series:
      - series: fairqueue_tenant_oldest_age_seconds{job="fairqueue",queue="celery",tenant="acme"}
        values: 90+60x30
      - series: fairqueue_tenant_oldest_age_seconds{job="fairqueue",queue="celery",tenant="globex"}
        values: 1x30
      - series: fairqueue_late{job="fairqueue",queue="celery",cause="one_tenant"}
        values: 1x30
    alert_rule_test:
      - alertname: FairqueueTenantLate
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: ticket, job: fairqueue, queue: celery, tenant: acme}
            exp_annotations:
              summary: Only tenant acme is late in queue celery.
              runbook: docs/runbook.md#fairqueuetenantlate

  - name: FairqueueTenantLate is silent when the queue pages
    interval: 1m
    input_series:
      - series: fairqueue_tenant_oldest_age_seconds{job="fairqueue",queue="celery",tenant="acme"}
        values: 90+60x30
      - series: fairqueue_tenant_oldest_age_seconds{job="fairqueue",queue="celery",tenant="globex"}
        values: 1x30
      - series: fairqueue_late{job="fairqueue",queue="celery",cause="one_tenant"}
        values: 0x30
      - series: fairqueue_late{job="fairqueue",queue="celery",cause="stalled"}
        values: 1x30
    alert_rule_test:
      - alertname: FairqueueTenantLate
        eval_time: 20m
        exp_alerts: []

  - name: FairqueueTenantLate passes over older tenants that have their own alert_age
    interval: 1m
    input_series:
      - series: fairqueue_tenant_oldest_age_seconds{job="fairqueue",queue="celery",tenant="acme"}
        values: 90+60x30
      - series: fairqueue_tenant_oldest_age_seconds{job="fairqueue",queue="celery",tenant="free"}
        values: 9000+60x30
      - series: fairqueue_tenant_alert_age_seconds{job="fairqueue",queue="celery",tenant="free"}
        values: Inf Inf Inf Inf Inf Inf Inf
      - series: fairqueue_tenant_oldest_age_seconds{job="fairqueue",queue="celery",tenant="batch"}
        values: 900+60x30
      - series: fairqueue_tenant_alert_age_seconds{job="fairqueue",queue="celery",tenant="batch"}
        values: 7200x30
      - series: fairqueue_late{job="fairqueue",queue="celery",cause="one_tenant"}
        values: 1x30
    alert_rule_test:
      - alertname: FairqueueTenantLate
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: ticket, job: fairqueue, queue: celery, tenant: acme}
            exp_annotations:
              summary: Only tenant acme is late in queue celery.
              runbook: docs/runbook.md#fairqueuetenantlate

  - name: FairqueueTenantLate is silent when a tenant's own alert_age pages
    interval: 1m
    input_series:
      - series: fairqueue_tenant_oldest_age_seconds{job="fairqueue",queue="celery",tenant="acme"}
        values: 90+60x30
      - series: fairqueue_tenant_alert_age_seconds{job="fairqueue",queue="celery",tenant="acme"}
        values: 30x30
      - series: fairqueue_tenant_oldest_age_seconds{job="fairqueue",queue="celery",tenant="globex"}
        values: 1x30
      - series: fairqueue_late{job="fairqueue",queue="celery",cause="one_tenant"}
        values: 0x30
      - series: fairqueue_late{job="fairqueue",queue="celery",cause="own_alert_age"}
        values: 1x30
    alert_rule_test:
      - alertname: FairqueueTenantLate
        eval_time: 20m
        exp_alerts: []

  - name: FairqueueNoWorker fires when work waits
    interval: 1m
    input_series:
      - series: fairqueue_workers{job="fairqueue",queue="celery"}
        values: 0x30
      - series: fairqueue_oldest_age_seconds{job="fairqueue",queue="celery"}
        values: 90+60x30
    alert_rule_test:
      - alertname: FairqueueNoWorker
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: page, job: fairqueue, queue: celery}
            exp_annotations:
              summary: Queue celery has work and no worker.
              runbook: docs/runbook.md#fairqueuenoworker

  - name: FairqueueNoWorker fires when work waits in the stock list
    interval: 1m
    input_series:
      - series: fairqueue_workers{job="fairqueue",queue="celery"}
        values: 0x30
      - series: fairqueue_oldest_age_seconds{job="fairqueue",queue="celery"}
        values: 0x30
      - series: fairqueue_stock_tasks{job="fairqueue",queue="celery"}
        values: 3x30
    alert_rule_test:
      - alertname: FairqueueNoWorker
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: page, job: fairqueue, queue: celery}
            exp_annotations:
              summary: Queue celery has work and no worker.
              runbook: docs/runbook.md#fairqueuenoworker

  - name: FairqueueNoWorker fires for work that is never late
    interval: 1m
    input_series:
      - series: fairqueue_workers{job="fairqueue",queue="celery"}
        values: 0x30
      - series: fairqueue_oldest_age_seconds{job="fairqueue",queue="celery"}
        values: 90+60x30
      - series: fairqueue_never_late_tenants{job="fairqueue",queue="celery"}
        values: 1x30
    alert_rule_test:
      - alertname: FairqueueNoWorker
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: page, job: fairqueue, queue: celery}
            exp_annotations:
              summary: Queue celery has work and no worker.
              runbook: docs/runbook.md#fairqueuenoworker

  - name: FairqueueNoWorker is silent when all the work is held
    interval: 1m
    input_series:
      - series: fairqueue_workers{job="fairqueue",queue="celery"}
        values: 0x30
      - series: fairqueue_oldest_age_seconds{job="fairqueue",queue="celery"}
        values: 0x30
      - series: fairqueue_queued_tasks{job="fairqueue",queue="celery"}
        values: 9x30
      - series: fairqueue_held_tasks{job="fairqueue",queue="celery"}
        values: 9x30
    alert_rule_test:
      - alertname: FairqueueNoWorker
        eval_time: 20m
        exp_alerts: []

  - name: FairqueueNoWorker is silent through a short restart
    interval: 1m
    input_series:
      - series: fairqueue_workers{job="fairqueue",queue="celery"}
        values: 1 1 1 0 0 0 0
      - series: fairqueue_oldest_age_seconds{job="fairqueue",queue="celery"}
        values: 90+60x30
    alert_rule_test:
      - alertname: FairqueueNoWorker
        eval_time: 6m
        exp_alerts: []

  - name: FairqueueClassStarved fires when only other queues are served
    interval: 1m
    input_series:
      - series: fairqueue_oldest_age_seconds{job="fairqueue",queue="bulk"}
        values: 0+60x30
      - series: fairqueue_worker_seconds_total{job="fairqueue",queue="bulk"}
        values: 7x30
      - series: fairqueue_worker_seconds_total{job="fairqueue",queue="celery"}
        values: 0+240x30
    alert_rule_test:
      - alertname: FairqueueClassStarved
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: ticket, job: fairqueue, queue: bulk}
            exp_annotations:
              summary: Queue bulk has had no worker time for 15 minutes, while others had.
              runbook: docs/runbook.md#fairqueueclassstarved

  - name: FairqueueClassStarved fires when some of the work can be late
    interval: 1m
    input_series:
      - series: fairqueue_oldest_age_seconds{job="fairqueue",queue="bulk"}
        values: 0+60x30
      - series: fairqueue_worst_age_seconds{job="fairqueue",queue="bulk"}
        values: 0+60x30
      - series: fairqueue_worker_seconds_total{job="fairqueue",queue="bulk"}
        values: 7x30
      - series: fairqueue_worker_seconds_total{job="fairqueue",queue="celery"}
        values: 0+240x30
    alert_rule_test:
      - alertname: FairqueueClassStarved
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: ticket, job: fairqueue, queue: bulk}
            exp_annotations:
              summary: Queue bulk has had no worker time for 15 minutes, while others had.
              runbook: docs/runbook.md#fairqueueclassstarved

  - name: FairqueueClassStarved is silent when all the work is never late
    interval: 1m
    input_series:
      - series: fairqueue_oldest_age_seconds{job="fairqueue",queue="bulk"}
        values: 0+60x30
      - series: fairqueue_worst_age_seconds{job="fairqueue",queue="bulk"}
        values: 0x30
      - series: fairqueue_worker_seconds_total{job="fairqueue",queue="bulk"}
        values: 7x30
      - series: fairqueue_worker_seconds_total{job="fairqueue",queue="celery"}
        values: 0+240x30
    alert_rule_test:
      - alertname: FairqueueClassStarved
        eval_time: 20m
        exp_alerts: []

  - name: FairqueueClassStarved is silent while one long task runs
    interval: 1m
    input_series:
      - series: fairqueue_oldest_age_seconds{job="fairqueue",queue="bulk"}
        values: 0+60x30
      - series: fairqueue_worker_seconds_total{job="fairqueue",queue="bulk"}
        values: 0+60x30
      - series: fairqueue_worker_seconds_total{job="fairqueue",queue="celery"}
        values: 0+240x30
    alert_rule_test:
      - alertname: FairqueueClassStarved
        eval_time: 20m
        exp_alerts: []

  - name: FairqueueClassStarved is silent when no queue is served
    interval: 1m
    input_series:
      - series: fairqueue_oldest_age_seconds{job="fairqueue",queue="bulk"}
        values: 0+60x30
      - series: fairqueue_worker_seconds_total{job="fairqueue",queue="bulk"}
        values: 7x30
      - series: fairqueue_worker_seconds_total{job="fairqueue",queue="celery"}
        values: 7x30
    alert_rule_test:
      - alertname: FairqueueClassStarved
        eval_time: 20m
        exp_alerts: []

  - name: FairqueueReservationsDoNotFit fires once for two exporters
    interval: 1m
    input_series:
      - series: fairqueue_missing_slots{job="fairqueue",queue="celery",instance="a"}
        values: 2x30
      - series: fairqueue_missing_slots{job="fairqueue",queue="celery",instance="b"}
        values: 2x30
    alert_rule_test:
      - alertname: FairqueueReservationsDoNotFit
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: ticket, job: fairqueue, queue: celery}
            exp_annotations:
              summary: Queue celery has too few live slots for those that it keeps.
              runbook: docs/runbook.md#fairqueuereservationsdonotfit

  - name: FairqueueReservationsDoNotFit is silent when they fit, and through a deploy
    interval: 1m
    input_series:
      - series: fairqueue_missing_slots{job="fairqueue",queue="bulk"}
        values: 0x30
      - series: fairqueue_missing_slots{job="fairqueue",queue="celery"}
        values: 0x9 2x10
    alert_rule_test:
      - alertname: FairqueueReservationsDoNotFit
        eval_time: 20m
        exp_alerts: []

  - name: FairqueueArrivalsAboveService fires when the backlog grows
    interval: 1m
    input_series:
      - series: fairqueue_accepted_tasks_total{job="fairqueue",queue="celery"}
        values: 0+600x40
      - series: fairqueue_served_tasks_total{job="fairqueue",queue="celery",outcome="succeeded"}
        values: 0+300x40
      - series: fairqueue_served_tasks_total{job="fairqueue",queue="celery",outcome="failed"}
        values: 0+100x40
      - series: fairqueue_queued_tasks{job="fairqueue",queue="celery"}
        values: 0+200x40
      - series: fairqueue_held_tasks{job="fairqueue",queue="celery"}
        values: 0x40
    alert_rule_test:
      - alertname: FairqueueArrivalsAboveService
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: ticket, job: fairqueue, queue: celery}
            exp_annotations:
              summary: Queue celery takes in more than it serves, and its backlog grows.
              runbook: docs/runbook.md#fairqueuearrivalsaboveservice

  - name: FairqueueArrivalsAboveService is silent when the growth is held work
    interval: 1m
    input_series:
      - series: fairqueue_accepted_tasks_total{job="fairqueue",queue="celery"}
        values: 0+600x40
      - series: fairqueue_served_tasks_total{job="fairqueue",queue="celery",outcome="succeeded"}
        values: 0+300x40
      - series: fairqueue_served_tasks_total{job="fairqueue",queue="celery",outcome="failed"}
        values: 0+100x40
      - series: fairqueue_queued_tasks{job="fairqueue",queue="celery"}
        values: 0+200x40
      - series: fairqueue_held_tasks{job="fairqueue",queue="celery"}
        values: 0+200x40
    alert_rule_test:
      - alertname: FairqueueArrivalsAboveService
        eval_time: 30m
        exp_alerts: []

  - name: FairqueueArrivalsAboveService is silent when service keeps up
    interval: 1m
    input_series:
      - series: fairqueue_accepted_tasks_total{job="fairqueue",queue="celery"}
        values: 0+600x40
      - series: fairqueue_served_tasks_total{job="fairqueue",queue="celery",outcome="succeeded"}
        values: 0+300x40
      - series: fairqueue_served_tasks_total{job="fairqueue",queue="celery",outcome="failed"}
        values: 0+299x40
      - series: fairqueue_queued_tasks{job="fairqueue",queue="celery"}
        values: 0+1x40
      - series: fairqueue_held_tasks{job="fairqueue",queue="celery"}
        values: 0x40
    alert_rule_test:
      - alertname: FairqueueArrivalsAboveService
        eval_time: 30m
        exp_alerts: []

  - name: FairqueueRefusing fires at a bound
    interval: 1m
    input_series:
      - series: fairqueue_refusals_total{job="fairqueue",queue="celery",reason="queue_full"}
        values: 0+30x30
    alert_rule_test:
      - alertname: FairqueueRefusing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: ticket, job: fairqueue, queue: celery, reason: queue_full}
            exp_annotations:
              summary: Queue celery keeps refusing work (queue_full).
              runbook: docs/runbook.md#fairqueuerefusing

  - name: FairqueueRefusing fires at a member's bound
    interval: 1m
    input_series:
      - series: fairqueue_refusals_total{job="fairqueue",queue="celery",reason="member_full"}
        values: 0+30x30
    alert_rule_test:
      - alertname: FairqueueRefusing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: ticket, job: fairqueue, queue: celery, reason: member_full}
            exp_annotations:
              summary: Queue celery keeps refusing work (member_full).
              runbook: docs/runbook.md#fairqueuerefusing

  - name: FairqueueRefusing is silent for rates, and for one burst
    interval: 1m
    input_series:
      - series: fairqueue_refusals_total{job="fairqueue",queue="celery",reason="rate"}
        values: 0+30x30
      - series: fairqueue_refusals_total{job="fairqueue",queue="celery",reason="queue_full"}
        values: 0 0 500x30
    alert_rule_test:
      - alertname: FairqueueRefusing
        eval_time: 15m
        exp_alerts: []

  - name: FairqueueExpiring fires at 5%
    interval: 1m
    input_series:
      - series: fairqueue_accepted_tasks_total{job="fairqueue",queue="celery"}
        values: 0+600x40
      - series: fairqueue_expired_tasks_total{job="fairqueue",queue="celery"}
        values: 0+30x30
    alert_rule_test:
      - alertname: FairqueueExpiring
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: ticket, job: fairqueue, queue: celery}
            exp_annotations:
              summary: More than 1% of the tasks of queue celery expire before they start.
              runbook: docs/runbook.md#fairqueueexpiring

  - name: FairqueueExpiring is silent at 0.5%
    interval: 1m
    input_series:
      - series: fairqueue_accepted_tasks_total{job="fairqueue",queue="celery"}
        values: 0+600x40
      - series: fairqueue_expired_tasks_total{job="fairqueue",queue="celery"}
        values: 0+3x30
    alert_rule_test:
      - alertname: FairqueueExpiring
        eval_time: 15m
        exp_alerts: []

  - name: FairqueueDeadTasks fires for one task
    interval: 1m
    input_series:
      - series: fairqueue_dead_list_tasks{job="fairqueue"}
        values: 0 1 1
    alert_rule_test:
      - alertname: FairqueueDeadTasks
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: ticket, job: fairqueue}
            exp_annotations:
              summary: The dead list has tasks that nobody has retried or dropped.
              runbook: docs/runbook.md#fairqueuedeadtasks

  - name: FairqueueDeadTasks is silent once the list is empty
    interval: 1m
    input_series:
      - series: fairqueue_dead_list_tasks{job="fairqueue"}
        values: 1 1 0
    alert_rule_test:
      - alertname: FairqueueDeadTasks
        eval_time: 2m
        exp_alerts: []

  - name: FairqueueRedisUnreadable fires when no exporter reads it
    interval: 1m
    input_series:
      - series: fairqueue_up{job="fairqueue"}
        values: 1 0x9
    alert_rule_test:
      - alertname: FairqueueRedisUnreadable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: page, job: fairqueue}
            exp_annotations:
              summary: No exporter can read Redis, so the other alerts are blind.
              runbook: docs/runbook.md#fairqueueredisunreadable

  - name: FairqueueRedisUnreadable is silent while one exporter reads it
    interval: 1m
    input_series:
      - series: fairqueue_up{job="fairqueue",instance="a"}
        values: 0x9
      - series: fairqueue_up{job="fairqueue",instance="b"}
        values: 1x9
    alert_rule_test:
      - alertname: FairqueueRedisUnreadable
        eval_time: 5m
        exp_alerts: []

  - name: FairqueueExporterDown fires once when the scrape fails
    interval: 1m
    input_series:
      - series: up{job="fairqueue"}
        values: 0x9
    alert_rule_test:
      - alertname: FairqueueExporterDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: page, job: fairqueue}
            exp_annotations:
              summary: No exporter is being scraped, so the other alerts are blind.
              runbook: docs/runbook.md#fairqueueexporterdown

  - name: FairqueueExporterDown fires when the target is gone
    interval: 1m
    input_series: []
    alert_rule_test:
      - alertname: FairqueueExporterDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: No exporter is being scraped, so the other alerts are blind.
              runbook: docs/runbook.md#fairqueueexporterdown

  - name: FairqueueExporterDown is silent while one exporter answers
    interval: 1m
    input_series:
      - series: up{job="fairqueue",instance="a"}
        values: 0x9
      - series: up{job="fairqueue",instance="b"}
        values: 1x9
      - series: fairqueue_up{job="fairqueue",instance="b"}
        values: 1x9
    alert_rule_test:
      - alertname: FairqueueExporterDown
        eval_time: 6m
        exp_alerts: []

  - name: FairqueueShardDown fires while shards stay down
    interval: 1m
    input_series:
      - series: fairqueue_shards_down{job="fairqueue"}
        values: 0 5 5 5
    alert_rule_test:
      - alertname: FairqueueShardDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: page, job: fairqueue}
            exp_annotations:
              summary: Some of the Cluster's shards do not answer, so their tenants are not served.
              runbook: docs/runbook.md#fairqueuesharddown

  - name: FairqueueShardDown is silent for a quick failover, and for one exporter that is cut off
    interval: 1m
    input_series:
      - series: fairqueue_shards_down{job="fairqueue",instance="a"}
        values: 0 5 0 0 0
      - series: fairqueue_shards_down{job="fairqueue",instance="b"}
        values: 5 5 5 5 5
    alert_rule_test:
      - alertname: FairqueueShardDown
        eval_time: 1m
        exp_alerts: []
      - alertname: FairqueueShardDown
        eval_time: 4m
        exp_alerts: []

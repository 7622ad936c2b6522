global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # One job for each Redis. FairqueueExporterDown looks for "fairqueue" in the job's name.
  - job_name: fairqueue
    static_configs:
      - targets: ["exporter:9818"]

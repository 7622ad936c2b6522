apiVersion: 1
providers:
  - name: fairqueue
    options:
      path: /etc/grafana/dashboards

apiVersion: 1
providers:
  - name: callgate
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards

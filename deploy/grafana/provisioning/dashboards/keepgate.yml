apiVersion: 1
providers:
  - name: keepgate
    type: file
    options: {path: /etc/grafana/dashboards}

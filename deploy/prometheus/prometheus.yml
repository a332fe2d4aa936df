global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - fleet.yml
  - alerts.yml

scrape_configs:
  # The stand-in cloud is not scraped: its answers would count as part of the fleet.
  - job_name: keepgate
    static_configs:
      - targets: ["gateway:8000"]
  - job_name: keepgate-hub
    static_configs:
      - targets: ["hub:8000"]

global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - recording.yml
  - alerts.yml

scrape_configs:
  - job_name: tpuobs
    static_configs:
      - targets: ["127.0.0.1:10431"]
    # For a slice, list its hosts in a file here: [{"targets": ["10.0.0.2:10431", ...]}]
    file_sd_configs:
      - files: ["targets/*.json"]

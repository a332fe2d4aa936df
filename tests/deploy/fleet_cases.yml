# Synthetic series. Ledger b has no labels; once it holds most of the traffic, a's cannot speak for it.
rule_files: [../../deploy/prometheus/fleet.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'keepgate_window_decisions{ledger="a", outcome="kept"}', values: 100 100}
      - {series: 'keepgate_window_decisions{ledger="b", outcome="kept"}', values: 5 900}
      - {series: 'keepgate_window_kept_weight{ledger="a", source="truth"}', values: 100 100}
      - {series: 'keepgate_window_kept_wrong{ledger="a", source="truth"}', values: 4 4}
      - {series: 'keepgate_window_bin_weight{ledger="a", source="truth"}', values: 100 100}
      - {series: 'keepgate_window_bin_wrong{ledger="a", source="truth"}', values: 4 4}
      - {series: 'keepgate_window_bin_confidence{ledger="a", source="truth"}', values: 99 99}
    promql_expr_test:
      - expr: &figures '{__name__=~"fleet:keepgate_(kept_error|ece):ratio"}'
        eval_time: 0m
        exp_samples:
          - {labels: 'fleet:keepgate_kept_error:ratio{source="truth"}', value: 0.04}
          - {labels: 'fleet:keepgate_ece:ratio{source="truth"}', value: 0.03}
      - expr: *figures
        eval_time: 1m
        exp_samples: []

  # One ledger holds two cascades of one model, a flat gateway shares it, and "new" has no labels.
  - interval: 1m
    input_series:
      - {series: 'keepgate_window_decisions{cascade="new", ledger="a", outcome="kept"}', values: 900}
      - {series: 'keepgate_window_decisions{cascade="doors", ledger="a", outcome="kept"}', values: 100}
      - {series: 'keepgate_window_kept_weight{cascade="doors", ledger="a", source="truth"}', values: 100}
      - {series: 'keepgate_window_kept_wrong{cascade="doors", ledger="a", source="truth"}', values: 4}
      - {series: 'keepgate_window_bin_weight{cascade="doors", ledger="a", source="truth"}', values: 100}
      - {series: 'keepgate_window_bin_wrong{cascade="doors", ledger="a", source="truth"}', values: 4}
      - {series: 'keepgate_window_bin_confidence{cascade="doors", ledger="a", source="truth"}', values: 99}
      - {series: 'keepgate_window_decisions{cascade="intent", ledger="a", outcome="kept"}', values: 300}
      - {series: 'keepgate_window_kept_weight{cascade="intent", ledger="a", source="truth"}', values: 300}
      - {series: 'keepgate_window_kept_wrong{cascade="intent", ledger="a", source="truth"}', values: 60}
      - {series: 'keepgate_window_bin_weight{cascade="intent", ledger="a", source="truth"}', values: 300}
      - {series: 'keepgate_window_bin_wrong{cascade="intent", ledger="a", source="truth"}', values: 60}
      - {series: 'keepgate_window_bin_confidence{cascade="intent", ledger="a", source="truth"}', values: 270}
      - {series: 'keepgate_window_decisions{ledger="a", outcome="kept"}', values: 50}
      - {series: 'keepgate_window_kept_weight{ledger="a", source="truth"}', values: 50}
      - {series: 'keepgate_window_kept_wrong{ledger="a", source="truth"}', values: 5}
      - {series: 'keepgate_window_bin_weight{ledger="a", source="truth"}', values: 50}
      - {series: 'keepgate_window_bin_wrong{ledger="a", source="truth"}', values: 5}
      - {series: 'keepgate_window_bin_confidence{ledger="a", source="truth"}', values: 47.5}
    promql_expr_test:
      - expr: *figures
        eval_time: 0m
        exp_samples:
          - {labels: 'fleet:keepgate_kept_error:ratio{cascade="doors", source="truth"}', value: 0.04}
          - {labels: 'fleet:keepgate_ece:ratio{cascade="doors", source="truth"}', value: 0.03}
          - {labels: 'fleet:keepgate_kept_error:ratio{cascade="intent", source="truth"}', value: 0.2}
          - {labels: 'fleet:keepgate_ece:ratio{cascade="intent", source="truth"}', value: 0.1}
          - {labels: 'fleet:keepgate_kept_error:ratio{source="truth"}', value: 0.1}
          - {labels: 'fleet:keepgate_ece:ratio{source="truth"}', value: 0.05}

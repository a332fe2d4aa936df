# Figures for a whole fleet. Replicas that share a ledger export the same sums, so each ledger is
# averaged over its replicas before ledgers are added. All gateways need the same monitor.bins.
# Cascades are never added together. Gateways with a flat config have no such label, and form a
# group of their own.
groups:
  - name: keepgate-fleet
    rules:
      - record: fleet:keepgate_window_decisions:sum
        expr: |
          sum by (cascade, outcome) (
            avg by (cascade, ledger, edge_version, outcome) (keepgate_window_decisions))

      - record: fleet:keepgate_window_kept_weight:sum
        expr: |
          sum by (cascade, source) (
            avg by (cascade, ledger, edge_version, source) (keepgate_window_kept_weight))

      - record: fleet:keepgate_window_bin_weight:sum
        expr: |
          sum by (cascade, source) (
            avg by (cascade, ledger, edge_version, source, bin) (keepgate_window_bin_weight))

      # The share of kept answers that are in ledgers with labels on them.
      - record: fleet:keepgate_kept_coverage:ratio
        expr: |
          fleet:keepgate_window_kept_weight:sum
            / on (cascade) group_left () fleet:keepgate_window_decisions:sum{outcome="kept"}

      # This and ECE are absent, not zero, where labels speak for under 90% of the fleet.
      - record: fleet:keepgate_kept_error:ratio
        expr: |
          sum by (cascade, source) (
            avg by (cascade, ledger, edge_version, source) (keepgate_window_kept_wrong))
            / fleet:keepgate_window_kept_weight:sum
          and fleet:keepgate_kept_coverage:ratio >= 0.9

      # Bins are pooled before their gaps are taken; the mean of the gateways' ECEs is not this.
      - record: fleet:keepgate_ece:ratio
        expr: |
          sum by (cascade, source) (abs(sum by (cascade, source, bin) (
            avg by (cascade, ledger, edge_version, source, bin) (
              keepgate_window_bin_weight - keepgate_window_bin_wrong - keepgate_window_bin_confidence
          )))) / fleet:keepgate_window_bin_weight:sum
          and fleet:keepgate_window_bin_weight:sum
            / on (cascade) group_left () sum by (cascade) (fleet:keepgate_window_decisions:sum) >= 0.9

# The hub reads this only at its start: `docker compose restart hub`.
monitor: {window: 15m}
guard: {limit: 0.05}
ledger:
  url: "sqlite:////var/lib/keepgate/hub.db"
  max_age: 30m
  max_age_labelled: 30m

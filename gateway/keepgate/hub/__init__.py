"""A fleet's hub: the ledger, monitor, guard and dashboard, over many devices."""

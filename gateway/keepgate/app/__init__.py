"""From a config file to running cascades: load, reload, start and stop."""

"""Errors whose message is meant for the user: it names the cause and the remedy."""


class KeepgateError(Exception):
    """Base of every error that keepgate raises on purpose."""


class ConfigError(KeepgateError):
    """The config, or a file that it names, cannot be used."""


class RequestError(KeepgateError):
    """A request, a label or a file of records is malformed."""


class UnknownDecision(KeepgateError):
    """No decision has this id or key."""


class Unavailable(KeepgateError):
    """The gateway is overloaded or cannot store anything now; the same call may work later."""

"""What each reason for a cloud failure says about the cloud's health and its bill."""

NOT_ASKED = frozenset(
    {
        "cloud_not_configured",
        "cloud_breaker_open",
        "cloud_busy",
        "cloud_over_share",
        "cloud_over_rate",
        "cloud_over_spend",
        "cloud_spend_unknown",
    }
)
"""The gateway held the call back."""

ABOUT_THE_QUESTION = frozenset(
    {"cloud_rejected", "cloud_no_prediction", "cloud_bad_prediction", "cloud_loop"}
)
"""The cloud is up, but this question gets no answer. One caller's bad inputs must not cut the
cloud off for everyone, so these never open the breaker."""

CLOUD_OR_QUESTION = frozenset({"cloud_error", "cloud_backend_error"})
"""Either may be at fault: many servers answer 500 to an input that they cannot read."""

NOT_BILLED = frozenset(
    {
        "cloud_unreachable",
        "cloud_tls_error",
        "cloud_unauthorized",
        "cloud_wrong_url",
        "cloud_quota_exhausted",
        "cloud_rate_limited",
        "cloud_rejected",
        "cloud_error",
        "cloud_loop",
    }
)
"""The cloud was not reached, or refused. After any other failure it may have done the work."""

KNOWN = (
    NOT_ASKED
    | ABOUT_THE_QUESTION
    | NOT_BILLED
    | {
        "cloud_timeout",
        "cloud_connection_lost",
        "cloud_empty_reply",
        "cloud_not_json",
        "cloud_bad_reply",
        "cloud_reply_too_large",
        "cloud_backend_error",
    }
)

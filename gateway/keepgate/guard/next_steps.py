"""The advice that verdicts and status screens share. Commands and config are in backticks."""

import re

_HOW_TO_GET_LABELS = {
    "truth": "Label {} kept answers in the review queue at `/review`, or send true labels with "
    "`keepgate feedback URL labels.csv`.",
    "cloud": "Have the cloud check {} kept answers, with `audit: {{rate: 0.1}}` or higher and a "
    "`cloud` section in the config.",
}
HOW_TO_FILL_GAPS = {
    "truth": "Label every answer that waits in the review queue at `/review`, right ones too, and "
    "lower `review.rate` until you can keep up.",
    "cloud": "Mend the cloud, or lower `audit.rate` to what it can answer.",
}
RETUNE = "`keepgate export -o new.csv && keepgate tune new.csv --write`"
WAIT = "Wait a moment and run `keepgate status` again; if this stays, the log has the cause."


def retuning_step(flags: str = "") -> str:
    return f"Certify new thresholds on the latest labels with {RETUNE[:-1]}{flags}`."


def for_cascade(step: str | None, name: str) -> str | None:
    """The step, with its commands naming one of several cascades."""
    return step and re.sub(
        r"keepgate (check|export|tune|rollback)\b", rf"\g<0> --model {name}", step
    )


def labelling_step(source: str, count: int | None = None) -> str:
    return _HOW_TO_GET_LABELS[source].format(f"about {count:,} more" if count else "some")

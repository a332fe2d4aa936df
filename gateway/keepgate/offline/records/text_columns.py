"""The columns that only records of text have."""

from typing import get_args

from keepgate.config.chat import ConfidenceName

METHODS: tuple[str, ...] = get_args(ConfidenceName)
ANSWER_COST = ("answer_seconds", "answer_tokens")
"""Filled in on the rows where every way to a confidence was tried."""

JUDGE_AGREES = "judge_agrees"
"""A model's word on whether the answer says what the cloud's says, where the rule says no."""
JUDGED_BY = "judged_by"
"""The model whose judgement the column `correct` holds."""


def trial_columns(method: str) -> tuple[str, str, str]:
    return f"confidence_by_{method}", f"seconds_by_{method}", f"tokens_by_{method}"


TRIAL_COLUMNS = (*ANSWER_COST, *(name for each in METHODS for name in trial_columns(each)))
TEXT_COLUMNS = (*TRIAL_COLUMNS, JUDGE_AGREES, JUDGED_BY)

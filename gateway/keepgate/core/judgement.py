"""Whether an answer was right. It is worked out once, by the answer's kind, and then stored."""

from enum import IntEnum

import msgspec

FEEDBACK = "feedback"
"""The judge, where a person said right or wrong."""
MODEL = "llm"
"""The judge, where a language model compared the answer with the cloud's."""


class Grade(IntEnum):
    """How an answer relates to its label. Most kinds use only RIGHT and WRONG."""

    RIGHT = 0
    WRONG_ARGUMENTS = 1
    WRONG = 2
    RIGHT_NO_TOOL = 3
    MISSED_CALL = 4

    @property
    def correct(self) -> bool:
        """Right in full."""
        return self in (Grade.RIGHT, Grade.RIGHT_NO_TOOL)

    @property
    def correct_tool(self) -> bool:
        """Right at the looser level, `correctness: tool`."""
        return self.correct or self is Grade.WRONG_ARGUMENTS


class Judgement(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The order of these fields is a stored format: only ever append, and give a default."""

    grade: Grade
    judge: str
    """The kind and its version, such as `tools/1`, or `feedback` where a person said so."""
    detailed: bool = False
    """The kind tells all five grades apart."""
    names: tuple[str, ...] | None = ()
    """The names in the label. None if the answer was called wrong, and no label was given."""
    given_names: tuple[str, ...] = ()
    """The names in the answer, less any of which it may have missed a case."""

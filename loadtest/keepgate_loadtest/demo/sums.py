"""Synthetic questions with known answers, and a calculator that stands in for a cloud."""

import random
import re
from typing import Any

from keepgate.cloud.protocol import CloudAnswer, CloudRequest

_SUM = re.compile(r"What is (\d{1,9}) ([+*]) (\d{1,9})\?")
# From sums that a tiny model can do to products that a large one cannot.
_LEVELS = (("+", range(1, 21), 300), ("*", range(2, 13), 100), ("+", range(21, 100), 50))
_HARDEST = ("*", range(101, 1000), 50)
_EXAMPLES = ("What is 23 + 4?", "What is 15 * 2?", "What is 30 + 12?")


def questions(seed: int = 0) -> list[str]:
    """No two are the same, and their order is random, so any part is like the rest."""
    chance, found = random.Random(seed), []
    for sign, numbers, count in (*_LEVELS, _HARDEST):
        for pair in chance.sample(range(len(numbers) ** 2), count):
            first, second = divmod(pair, len(numbers))
            found.append(f"What is {numbers[first]} {sign} {numbers[second]}?")
    chance.shuffle(found)
    return found


def solve(question: str) -> str | None:
    if not (match := _SUM.fullmatch(question)):
        return None
    first, second = int(match[1]), int(match[3])
    return str(first + second if match[2] == "+" else first * second)


def request_for(question: str) -> dict[str, Any]:
    """The earlier turns show even a tiny model that it should give only the number."""
    messages = [{"role": "system", "content": "Reply with the number and nothing else."}]
    for example in _EXAMPLES:
        messages.append({"role": "user", "content": example})
        messages.append({"role": "assistant", "content": str(solve(example))})
    return {"messages": [*messages, {"role": "user", "content": question}]}


class Calculator:
    async def ask(self, request: CloudRequest) -> CloudAnswer:
        question = str((request.messages or [{}])[-1].get("content"))
        return CloudAnswer(solve(question) or "This stand-in only does sums; add --cloud URL.")

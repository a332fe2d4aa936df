"""Guesses at an endpoint's format: the usual request templates, and the paths in its reply."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from jmespath.exceptions import JMESPathError

from keepgate.cloud.backends.json_api import class_scores, is_number
from keepgate.cloud.json_template import compile_path
from keepgate.core.class_names import class_name
from keepgate.core.errors import KeepgateError
from keepgate.kinds.base import AnswerKind
from keepgate_models.photo_formats import format_in_base64

_MAX_DEPTH = 8
_ANSWER_KEY = re.compile(
    "predict|label|class|categor|intent|answer|result|output|sentiment|tag|topic|decision"
    "|display_?name|species|detection|object|box|call|response|completion|content|generated",
    re.IGNORECASE,
)
_SCORE_KEY = re.compile("score|conf|prob|logit", re.IGNORECASE)
_OTHER_KEY = re.compile(
    "^(id|object|role|index|type)$|model|version|status|error|detail|message|time|latency|usage"
    "|token|reason|(request|trace)_?id|count|^num_|_ms$|shape|datatype",
    re.IGNORECASE,
)


def usual_requests(example: Any, refusal: Any) -> list[Any]:
    """Templates to try. Those that use the field which the refusal asks for come first."""
    named = _missing_fields(refusal)
    if isinstance(example, str) and (format_in_base64(example) or example.startswith("data:")):
        asked = [{name: value} for name in named for value in ("$base64", "$file")]
        usual = [{"image": "$base64"}, {"file": "$file"}, "$file", {"inputs": "$base64"}]
        return [*asked, *usual, {"instances": [{"b64": "$base64"}]}]
    asked_for = [{name: value} for name in named for value in ("$input", ["$input"])]
    own_name = {"text" if isinstance(example, str) else "features": "$input"}
    batches = [{"instances": ["$input"]}, {"inputs": ["$input"]}, {"inputs": "$input"}]
    return [*asked_for, *batches, own_name, "$input"]


def _missing_fields(refusal: Any) -> list[str]:
    """The one field of the body that FastAPI's 422 reply says is missing."""
    match refusal:
        case {"detail": [{"loc": ["body", str(name)], "type": "missing" | "value_error.missing"}]}:
            return [name]
    return []


class _Guess(NamedTuple):
    rank: int
    prediction: str
    confidence: str | None = None


def likely_paths(reply: Any, kind: AnswerKind, example: Any) -> list[dict[str, str]]:
    """Values for `prediction` and `confidence`, the likeliest first. Empty if ambiguous."""
    search = _Search(kind, example)
    if search.ambiguous_paths(reply):
        return []
    return [
        {"prediction": prediction} | ({"confidence": confidence} if confidence else {})
        for _, prediction, confidence in search.guesses(reply)
    ]


def path_advice(reply: Any, kind: AnswerKind, example: Any) -> str:
    """What to write for a reply whose answer could not be read or guessed."""
    advice = "set cloud.json.prediction to the path of its answer"
    if paths := _Search(kind, example).ambiguous_paths(reply):
        return f"{advice}, which could be {' or '.join(paths[:4])}"
    fractions = list(_fractions(reply, "", 0))
    if len(fractions) == 1 and len(classes := kind.classes or ()) == 2:
        no, yes = map(json.dumps, classes)
        return (
            f"if {fractions[0]} is the chance of {yes}, set cloud.json.prediction to "
            f"'{fractions[0]} > `0.5`' and cloud.json.labels to {{false: {no}, true: {yes}}}"
        )
    return f"{advice}, such as predictions[0].label"


def _fractions(value: Any, path: str, depth: int) -> Iterator[str]:
    if isinstance(value, float) and 0 <= value <= 1:
        yield path or "@"
    elif isinstance(value, list) and depth < _MAX_DEPTH:
        for at, each in enumerate(value[:2]):
            yield from _fractions(each, f"{path}[{at}]", depth + 1)
    elif isinstance(value, dict) and depth < _MAX_DEPTH:
        for key, each in value.items():
            if not _OTHER_KEY.search(key):
                yield from _fractions(each, _child(path, key), depth + 1)


def _child(path: str, key: str) -> str:
    name = key if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key) else json.dumps(key)
    return f"{path}.{name}" if path else name


def _score_key(fields: dict[str, Any]) -> str | None:
    return next((k for k, v in fields.items() if _SCORE_KEY.search(k) and is_number(v)), None)


def _share_key(items: list[Any]) -> str | None:
    """The field whose values sum to 1, whatever it is called."""
    for key in items[0]:
        shares = [each[key] for each in items if isinstance(each, dict) and key in each]
        if all(isinstance(share, float) for share in shares) and abs(math.fsum(shares) - 1) < 0.01:
            return str(key)
    return None


class _Search:
    def __init__(self, kind: AnswerKind, example: Any) -> None:
        self._kind, self._example = kind, example
        self._one_class = kind.chosen_by_scores and not kind.expects_calls
        self._classes = {class_name(each).casefold() for each in kind.classes or kind.known_names}

    def guesses(self, reply: Any) -> list[_Guess]:
        found = (guess for guess in self.within(reply, "", "", 0) if guess.rank > 0)
        return sorted(found, key=lambda guess: -guess.rank)

    def ambiguous_paths(self, reply: Any) -> list[str]:
        """The likeliest path and the close ones that give another class. Empty if none does."""
        found: list[tuple[_Guess, Any]] = []
        for guess in self.guesses(reply) if self._one_class else ():
            with suppress(JMESPathError, TypeError):
                found.append((guess, compile_path(guess.prediction).search(reply)))
        if not found or isinstance(found[0][1], dict | list):
            return []
        best, answer = found[0]
        others = [
            guess.prediction
            for guess, value in found
            if type(value) is type(answer) and value != answer
            if guess.rank + 1 >= best.rank or class_name(value).casefold() in self._classes
        ]
        return others and [best.prediction, *others]

    def within(self, value: Any, path: str, key: str, depth: int) -> Iterator[_Guess]:
        """`key` is the nearest key above the value."""
        if depth > _MAX_DEPTH or value is None or value == self._example:
            return
        if not isinstance(value, dict | list):
            if self._one_class or self._reads(value):
                yield _Guess(self._rank(value, key) + (not key), path or "@")
        elif (rank := self._rank_whole(value, key)) > 0:
            yield _Guess(rank, path or "@")
        elif isinstance(value, dict):
            yield from self._in_object(value, path, depth)
        elif len(value) == 1 or (value and isinstance(value[0], dict)):
            yield from self._in_list(value, path, key, depth)

    def _in_object(self, fields: dict[str, Any], path: str, depth: int) -> Iterator[_Guess]:
        if pair := self._names_with_scores(fields):
            yield _Guess(8, f"[{', '.join(_child(path, key) for key in pair)}]")
            return
        score = _score_key(fields)
        fraction = score is not None and 0 <= fields[score] <= 1
        for key, value in fields.items():
            if key != score and (isinstance(value, dict | list) or not _OTHER_KEY.search(key)):
                for guess in self.within(value, _child(path, key), key, depth + 1):
                    if score and fraction and not isinstance(value, dict | list):
                        guess = _Guess(guess.rank + 1, guess.prediction, _child(path, score))
                    yield guess

    def _in_list(self, items: list[Any], path: str, key: str, depth: int) -> Iterator[_Guess]:
        """A batch of one, or a class with its score in each item."""
        score = _score_key(items[0]) if len(items) > 1 else None
        several_classes = len(items) > 1 and self._one_class
        if several_classes and (score := score or _share_key(items)) is None:
            # With no scores, the first class need not be the best.
            return
        if score is None:
            yield from self.within(items[0], f"{path}[0]", key, depth + 1)
        elif self._one_class:
            best = f"max_by({path or '@'}, &{_child('', score)})"
            yield from self.within(items[0], best, key, depth + 1)

    def _names_with_scores(self, fields: dict[str, Any]) -> tuple[str, str] | None:
        """Two lists side by side. Their order need not be the edge's, so both must be read."""
        lists = {key: v for key, v in fields.items() if isinstance(v, list) and len(v) > 1}
        scores = next((key for key in lists if _SCORE_KEY.search(key)), None)
        if scores is None or not (self._one_class or self._kind.scores_each_name):
            return None
        names = [
            key for key in lists if key != scores and class_scores([lists[key], lists[scores]])
        ]
        names.sort(key=lambda key: -self._rank(lists[key][0], key))
        return (names[0], scores) if names else None

    def _rank(self, value: Any, key: str) -> int:
        # Of two classes, 0.0 or 1.0 may be a probability that happens to be whole.
        if isinstance(value, float) and (not value.is_integer() or len(self._classes) == 2):
            return -9
        name = class_name(value).casefold()
        # Any small number is a class's id, so only a name says much.
        known = (name in self._classes) * (1 if name.isdecimal() else 4)
        return known + 2 * bool(_ANSWER_KEY.search(key))

    def _rank_whole(self, value: Any, key: str) -> int:
        """How likely it is that a list or an object is the answer as it stands."""
        if not self._one_class:
            hinted = bool(_ANSWER_KEY.search(key)) or not key
            return 1 + 2 * hinted if (value or hinted) and self._reads(value) else 0
        scores = class_scores(value) or []
        if len(scores) < 2:
            return 0
        if isinstance(value, dict) and any(str(n).casefold() in self._classes for n, _ in scores):
            return 4
        hinted = bool(_SCORE_KEY.search(key) or _ANSWER_KEY.search(key)) or not key
        if isinstance(value, dict):
            # Otherwise {"label": 3, "score": 0.9} would be two classes.
            return int(hinted and not any(map(_SCORE_KEY.search, value)) and _all_real(value))
        if all(isinstance(each, int) for each in value) and not _SCORE_KEY.search(key):
            # These may be the ids of classes, the best first.
            return 0
        return hinted + (len(scores) == len(self._classes))

    def _reads(self, value: Any) -> bool:
        with suppress(KeepgateError):
            self._kind.read(value)
            return not (self._kind.expects_calls and not isinstance(value, list | dict))
        return False


def _all_real(scores: dict[str, Any]) -> bool:
    return all(isinstance(score, float) for score in scores.values())

"""Finds the fixed template around the text that varies, from a sample of calls and answers."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

import msgspec

MIN_SAMPLES = 20
"""Calls that a template is taken from."""
MIN_DISTINCT = 5
_MAX_RARE_SHARE = 0.15
"""Plain-text replies are a small set if at most this share is unusable or was seen only once."""
_OWN_TEMPLATE = 48
"""Characters that some calls must share beyond the rest, to be taken for another template."""
_OWN_INSTRUCTIONS = 24
"""The same, where the user's message holds the only instructions."""
_ANY_TEMPLATE = 4
"""The same, among calls that cannot be learned together anyway."""
_MIN_CLUSTER = 3
_LOPSIDED = 0.75
_MAX_DEPTH = 6
_MIN_FIXED_LINE = 16
_SENTENCE = re.compile(r"\b[^\W\d]+(?: [^\W\d]+){4}|[\u0e00-\u109f\u3040-\u9fff]{8}")
"""Five words in a row, or as much of a script that has no spaces."""
_DAY_OR_MONTH = (
    r"\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
)
_BEGUN_TIME = re.compile(rf"(?:\d|{_DAY_OR_MONTH})(?:[\d:/.,T -]|{_DAY_OR_MONTH}|at\b)*\Z")
_BEGUN_WORD = re.compile(r"(?:[0-9a-f]{4,8}-)*[A-Za-z0-9]*\Z")
"""The start of a word, or of a UUID, whose first groups may be a time."""
_LONGEST_VALUE = 64


class Sample(NamedTuple):
    text: str
    answer: str | None
    """Its class. None for a reply that has none."""
    calls: int = 1


def _digest(text: str) -> str:
    return blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()


def _long_lines(lines: Sequence[str]) -> set[str]:
    return {line for line in set(lines) if len(line.strip()) >= _MIN_FIXED_LINE}


class Template(msgspec.Struct, frozen=True):
    """Holds hashes, and none of the prompt. The names are a stored format."""

    prefix_length: int
    prefix: str
    suffix_length: int
    suffix: str
    inner_lines: tuple[str, ...]
    """Fixed lines between parts that vary."""
    line_count: int | None
    """The number of varying lines, if constant, so that a prompt with one more does not match."""

    def input_in(self, text: str) -> str | None:
        """What varies in the text. None if it was not made from this template."""
        start, end = self.prefix_length, len(text) - self.suffix_length
        if start > end or (_digest(text[:start]), _digest(text[end:])) != (
            self.prefix,
            self.suffix,
        ):
            return None
        lines = text[start:end].strip().split("\n")
        if self.inner_lines:
            wanted = set(self.inner_lines)
            fixed = {each for each in _long_lines(lines) if _digest(each) in wanted}
            if len(fixed) < len(wanted):
                return None
            lines = [each for each in lines if each not in fixed]
        return "\n".join(lines) if self.line_count in (None, len(lines)) else None

    @property
    def specificity(self) -> tuple[int, int, bool]:
        """Of two templates that fit a text, the one with more of it wins."""
        fixed = self.prefix_length + self.suffix_length
        return fixed, len(self.inner_lines), self.line_count is not None


class FoundTemplate(NamedTuple):
    template: Template
    wording: str
    """Its fixed text, to name the task by."""


def find_template(samples: Sequence[Sample], typed: bool, instructed: bool) -> FoundTemplate | None:
    """The template of some of these calls whose answers are a small set. The texts all differ.

    `typed`: a schema limits the answers. `instructed`: the user's message is not the whole prompt.
    """
    group = _learnable_group(samples, typed, typed or instructed, _MAX_DEPTH)
    if group is None:
        return None
    prefix, suffix, rests = _split(group)
    split = [rest.strip().split("\n") for rest in rests]
    inner = _long_lines(split[0]).intersection(*split)
    counts = {sum(line not in inner for line in lines) for lines in split}
    template = Template(
        len(prefix),
        _digest(prefix),
        len(suffix),
        _digest(suffix),
        tuple(sorted(map(_digest, inner))),
        counts.pop() if len(counts) == 1 else None,
    )
    return FoundTemplate(template, f"{prefix}…{suffix}" if prefix or suffix else "")


def _learnable_group(
    group: Sequence[Sample], typed: bool, has_question: bool, depth: int
) -> Sequence[Sample] | None:
    if not depth or not _is_enough(group):
        return None
    learnable = _is_small_set(group, typed)
    if not learnable or (not has_question and _are_short_templates(group)):
        clusters = _clusters(group, _ANY_TEMPLATE, False)
    else:
        shared = _OWN_TEMPLATE if has_question else _OWN_INSTRUCTIONS
        clusters = _clusters(group, shared, has_question)
        # Calls that share words and always get one answer are alike inputs, not another prompt.
        lopsided = _top_share(group) >= _LOPSIDED
        clusters = [each for each in clusters if lopsided or _top_share(each) < _LOPSIDED]
        if not clusters:
            return group
    clustered = {sample.text for each in clusters for sample in each}
    rest = [sample for sample in group if sample.text not in clustered]
    for part in [*clusters, rest] if learnable else clusters:
        if found := _learnable_group(part, typed, has_question, depth - 1):
            return found
    return None


def _are_short_templates(group: Sequence[Sample]) -> bool:
    """As one task they would have no fixed words, and any chat would fit it."""
    if any(_split(group)[:2]):
        return False
    alike = {sample.text for each in _clusters(group, _ANY_TEMPLATE, False) for sample in each}
    return len(alike) >= (1 - _MAX_RARE_SHARE) * len(group)


def _is_enough(group: Sequence[Sample]) -> bool:
    repeated = len(group) >= MIN_DISTINCT and sum(s.calls for s in group) >= 5 * MIN_SAMPLES
    return len(group) >= MIN_SAMPLES or repeated


def _is_small_set(group: Sequence[Sample], typed: bool) -> bool:
    """The share of answers seen once estimates the chance of a new one (Good–Turing)."""
    counts = Counter(sample.answer for sample in group)
    unusable = counts.pop(None, 0)
    if typed:
        return 2 * unusable < len(group)
    return unusable + sum(n == 1 for n in counts.values()) <= _MAX_RARE_SHARE * len(group)


def _top_share(group: Sequence[Sample]) -> float:
    return max(Counter(sample.answer for sample in group).values()) / len(group)


def _clusters(group: Sequence[Sample], shared: int, in_sentences: bool) -> list[list[Sample]]:
    """The parts of the group that begin or end with so many more characters alike.

    With `in_sentences`, shared names and fields, as in a signature or in JSON, do not count.
    """
    parts, rests = [], _split(group)[2]
    for direction in 1, -1:
        found: defaultdict[str, dict[str, Sample]] = defaultdict(dict)
        for sample, rest in zip(group, rests, strict=True):
            if len(rest := rest[::direction]) > shared:
                found[rest[:shared]][rest] = sample
        parts += [
            list(alike.values())
            for alike in found.values()
            if _MIN_CLUSTER <= len(alike) < len(group)
            and (not in_sentences or _SENTENCE.search(_common_start(list(alike))))
        ]
    return sorted(parts, key=len, reverse=True)


def _split(group: Sequence[Sample]) -> tuple[str, str, list[str]]:
    """The common prefix and suffix, without what inputs share by chance, and what is left."""
    texts = [sample.text for sample in group]
    prefix = _common_start(texts)
    # A part of a word, or the first digits of a number or a time.
    in_number = all(text[len(prefix) :][:1].isdigit() for text in texts)
    patterns = (_BEGUN_WORD, _BEGUN_TIME) if in_number else (_BEGUN_WORD,)
    begun = (each.search(prefix, max(len(prefix) - _LONGEST_VALUE, 0)) for each in patterns)
    prefix = _worded(prefix[: min(each.start() for each in begun if each)])
    suffix = _common_start([text[len(prefix) :][::-1] for text in texts])[::-1]
    suffix = _worded(re.sub("^[A-Za-z0-9]*[.?!]*", "", suffix))
    return prefix, suffix, [text[len(prefix) : len(text) - len(suffix)] for text in texts]


def _common_start(texts: Sequence[str]) -> str:
    first, last = min(texts), max(texts)
    pairs = enumerate(zip(first, last, strict=False))
    return first[: next((at for at, (a, b) in pairs if a != b), len(first))]


def _worded(text: str) -> str:
    return text if any(map(str.isalpha, text)) else ""

"""Watches the calls that belong to no task yet, in bounded memory, until a task shows itself."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from keepgate.proxy.answer_form import MAX_REPLY_CHARACTERS
from keepgate.proxy.templates import MIN_SAMPLES, FoundTemplate, Sample, find_template

MAX_PROMPTS = 2000
MAX_SAMPLES = 400
MAX_SAMPLED_CHARACTERS = 8_000_000
"""Over all prompts."""
MIN_LISTED_CALLS = 5
_SEARCH_EVERY = 5
_SAMPLE_OVERHEAD = 400
"""For its answer and its objects, in characters."""


@dataclass(eq=False, slots=True)
class Prompt:
    """Calls that differ only in their last user message. They may hold several templates."""

    id: str
    api: str
    model: str
    title: str
    typed: bool
    instructed: bool
    calls: int = 0
    obstacle: str | None = None
    no_room: str | None = None
    """Why a task that it holds could not be made."""
    samples: dict[str, Sample] = field(default_factory=dict)
    """By text, oldest first. They are never stored."""
    characters: int = 0
    sampled: int = 0

    def status(self) -> tuple[str, str]:
        """Its state, and the reason why it is not served."""
        if obstacle := self.obstacle or self.no_room:
            return "relayed", obstacle
        unusable = sum(sample.answer is None for sample in list(self.samples.values()))
        if len(self.samples) >= MIN_SAMPLES and 2 * unusable >= len(self.samples):
            if self.typed:
                return "relayed", "most of its replies are cut off, refused or outside the schema"
            return (
                "relayed",
                f"its replies are free text, of over {MAX_REPLY_CHARACTERS} characters",
            )
        if len(self.samples) >= MIN_SAMPLES and not self.typed:
            return "relayed", "its replies are free text: so far they repeat too rarely to learn"
        return (
            "learning",
            "it has had too few different inputs to tell its fixed text from the rest",
        )


class Discovery:
    def __init__(self) -> None:
        self._prompts: OrderedDict[str, Prompt] = OrderedDict()
        """The one that was used longest ago is first."""
        self._characters = 0

    def recurring(self) -> Iterator[Prompt]:
        return (each for each in list(self._prompts.values()) if each.calls >= MIN_LISTED_CALLS)

    def note_call(self, new: Prompt) -> Prompt:
        """Returns the known prompt with that id, if there is one."""
        prompt = self._prompts.setdefault(new.id, new)
        self._prompts.move_to_end(new.id)
        prompt.calls, prompt.obstacle = prompt.calls + 1, new.obstacle
        self._forget_oldest()
        return prompt

    def add_sample(self, prompt: Prompt, text: str, answer: str | None) -> FoundTemplate | None:
        if self._prompts.get(prompt.id) is not prompt:
            return None
        earlier = self._remove(prompt, text)
        prompt.samples[text] = Sample(text, answer, 1 + (earlier.calls if earlier else 0))
        self._count(prompt, len(text) + _SAMPLE_OVERHEAD)
        while len(prompt.samples) > MAX_SAMPLES or 2 * prompt.characters > MAX_SAMPLED_CHARACTERS:
            self._remove(prompt, next(iter(prompt.samples)))
        self._forget_oldest()
        prompt.sampled += 1
        # A search takes time in proportion to the samples, so a long run is searched more rarely.
        if prompt.sampled % (_SEARCH_EVERY * (1 + len(prompt.samples) // 50)):
            return None
        return find_template(list(prompt.samples.values()), prompt.typed, prompt.instructed)

    def hand_over(self, prompt: Prompt, found: FoundTemplate) -> int:
        """Forgets the sampled calls that fit the template, and returns their number."""
        taken = [s for s in prompt.samples.values() if found.template.input_in(s.text) is not None]
        for sample in taken:
            self._remove(prompt, sample.text)
        # With no other kind of call in sight, those that were not sampled were alike.
        calls = sum(sample.calls for sample in taken) if prompt.samples else prompt.calls
        calls = min(calls, prompt.calls)
        prompt.calls -= calls
        return calls

    def _remove(self, prompt: Prompt, text: str) -> Sample | None:
        if (sample := prompt.samples.pop(text, None)) is not None:
            self._count(prompt, -len(text) - _SAMPLE_OVERHEAD)
        return sample

    def _count(self, prompt: Prompt, characters: int) -> None:
        prompt.characters += characters
        self._characters += characters

    def _forget_oldest(self) -> None:
        while len(self._prompts) > MAX_PROMPTS or self._characters > MAX_SAMPLED_CHARACTERS:
            self._characters -= self._prompts.popitem(last=False)[1].characters

"""Train and export the bundled tool caller, its catalog, and the demo's cloud model.

    cd models && python -m training.tools edge cloud --data FOLDER

Every setting here was chosen on the validation part (`--validate`). The bundled weights are then
fitted on the train and validation parts together. The calibration and test parts are never read.
"""

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from keepgate_models.bundled import ASSETS
from keepgate_models.toolcaller.encoder import ENCODER, WordEncoder
from keepgate_models.toolcaller.home_requests import Request, load_requests
from keepgate_models.toolcaller.model import FORMAT_VERSION, ReadWords, ToolCaller
from keepgate_models.toolcaller.words import UNKNOWN, Vocabulary, Word, split_words
from training.tool_nets import Ensemble, ToolNet, export, tag_loss

BATCH = 32


@dataclass(frozen=True)
class Recipe:
    file: str
    width: int
    hidden: int
    members: int
    epochs: int
    no_tool_bias: float
    """Added to the logit of "no tool", whose examples are few and have little in common."""


EDGE = Recipe("home-tools.onnx", width=64, hidden=96, members=1, epochs=20, no_tool_bias=1.5)
CLOUD = Recipe(
    "home-tools-cloud-head.onnx", width=384, hidden=96, members=3, epochs=15, no_tool_bias=1.5
)
COMMON_PIECES = 8_000


class Task:
    """The tools, and the arguments that each took in the training rows."""

    def __init__(self, rows: Sequence[Request]) -> None:
        self.tools: list[str | None] = [None, *sorted({row.tool for row in rows if row.tool})]
        self.arguments = sorted({name for row in rows for name, _ in row.slots})
        self.taken: dict[str | None, set[str]] = defaultdict(set)
        for row in rows:
            self.taken[row.tool].update(name for name, _ in row.slots)

    def allowed_tags(self) -> Tensor:
        names = [name for name in self.arguments for _ in ("begin", "continue")]
        return torch.tensor([[True, *(n in self.taken[t] for n in names)] for t in self.tools])

    def tags(self, row: Request, words: Sequence[Word]) -> list[int]:
        tags, forms, cursor = [0] * len(words), [word.form for word in words], 0
        for name, value in row.slots:
            wanted = [word.form for word in split_words(value)]
            starts = (i for i in range(cursor, len(forms)) if forms[i : i + len(wanted)] == wanted)
            if wanted and (start := next(starts, None)) is not None:
                begin, cursor = 2 * self.arguments.index(name) + 1, start + len(wanted)
                tags[start:cursor] = [begin] + [begin + 1] * (len(wanted) - 1)
        return tags

    def catalog(self) -> list[dict[str, Any]]:
        value = {"type": ["string", "array"], "items": {"type": "string"}}
        return [
            {
                "name": tool,
                "description": tool.replace("_", ": ", 1).replace("_", " "),
                "parameters": {
                    "type": "object",
                    "properties": dict.fromkeys(sorted(self.taken[tool]), value),
                    "additionalProperties": False,
                },
            }
            for tool in self.tools
            if tool
        ]


def small_vocabulary(encoder: WordEncoder, rows: Sequence[Request]) -> list[str]:
    """The training rows' pieces, the encoder's commonest words, and enough letters to spell."""
    words = [word for row in rows for word in split_words(row.text)]
    used = {encoder.pieces[piece] for word in words for piece in encoder.vocabulary.pieces(word)}
    plain = [piece for piece in encoder.pieces if piece.removeprefix("##").isascii()]
    letters = {piece for piece in plain if len(piece.removeprefix("##")) == 1}
    # The encoder lists its words from common to rare.
    common = [piece for piece in plain if piece.removeprefix("##").isalpha()][:COMMON_PIECES]
    return ["[PAD]", UNKNOWN, *sorted({*used, *letters, *common} - {UNKNOWN})]


def initial_embeddings(encoder: WordEncoder, pieces: Sequence[str], width: int) -> Tensor:
    """The principal components of each piece as the encoder reads it alone."""
    ids = encoder.vocabulary.ids
    vectors = np.stack([encoder.piece_vectors([ids[piece]])[:, -1].mean(0) for piece in pieces])
    vectors -= vectors.mean(0)
    reduced = vectors @ np.linalg.svd(vectors, full_matrices=False)[2][:width].T
    return torch.from_numpy(0.5 * reduced / reduced.std(0))


def grouped(task: Task, rows: Sequence[Request], read: ReadWords) -> list[list[Tensor]]:
    """Inputs, tools and tags, for each length of request."""
    by_length = defaultdict(list)
    for row in rows:
        words = split_words(row.text)
        by_length[len(words)].append(
            (read(words), task.tools.index(row.tool), task.tags(row, words))
        )
    return [
        [torch.from_numpy(np.array(column)) for column in zip(*group, strict=True)]
        for group in by_length.values()
    ]


def fit(net: ToolNet, groups: list[list[Tensor]], epochs: int) -> None:
    steps = epochs * sum(math.ceil(len(group[0]) / BATCH) for group in groups)
    optimiser = torch.optim.AdamW(net.parameters(), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, steps, pct_start=0.1)
    net.train()
    for _ in range(epochs):
        batches = [(g, picks) for g in groups for picks in torch.randperm(len(g[0])).split(BATCH)]
        for index in torch.randperm(len(batches)):
            group, picks = batches[index]
            inputs, tools, tags = (column[picks] for column in group)
            tool_logits, states = net.read(_word_dropout(inputs))
            loss = nn.functional.cross_entropy(
                tool_logits, tools, reduction="sum", label_smoothing=0.05
            )
            loss = loss + tag_loss(net.tag_scores(states, tools), net.tag_to_tag, tags)
            optimiser.zero_grad()
            (loss / BATCH).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 5)
            optimiser.step()
            schedule.step()


def _word_dropout(inputs: Tensor) -> Tensor:
    """Makes the net read context, as it must for a name that it has never seen."""
    blank = torch.zeros_like(inputs[0, 0])
    if not inputs.is_floating_point():
        blank[0] = 1  # The id of the unknown piece.
    hidden = inputs.clone()
    hidden[torch.rand(inputs.shape[:2]) < 0.08] = blank
    return hidden


def build(recipe: Recipe, rows: Sequence[Request], encoder: WordEncoder, out: Path) -> ToolCaller:
    task = Task(rows)
    description: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "tools": task.tools,
        "arguments": task.arguments,
    }
    read: ReadWords
    if recipe.file == EDGE.file:
        description["vocabulary"] = pieces = small_vocabulary(encoder, rows)
        read, embeddings = (
            Vocabulary(pieces).table,
            initial_embeddings(encoder, pieces, recipe.width),
        )
        lines = ",\n".join(json.dumps(tool) for tool in task.catalog())
        (out / "home-tools.catalog.json").write_text(f"[\n{lines}\n]\n")
    else:
        description["encoder"] = ENCODER
        read, embeddings = encoder.word_vectors, None
    groups, members = grouped(task, rows, read), []
    for _ in range(recipe.members):
        net = ToolNet(task.allowed_tags(), recipe.width, recipe.hidden, embeddings)
        fit(net, groups, recipe.epochs)
        net.tool.bias.data[0] += recipe.no_tool_bias
        members.append(net)
    example = torch.from_numpy(read(split_words("wake me at seven")))[None]
    export(Ensemble(members), example, description, out / recipe.file)
    return ToolCaller(out / recipe.file, word_vectors=read if embeddings is None else None)


def summary(model: ToolCaller, rows: Sequence[Request]) -> str:
    answers = list(zip(model.run([row.text for row in rows]).predictions, rows, strict=True))
    calls = [(answer, row) for answer, row in answers if row.tool]
    tool = np.mean([bool(answer) and answer[0]["name"] == row.tool for answer, row in calls])
    full = np.mean([answer == row.label for answer, row in calls])
    none = np.mean([answer == [] for answer, row in answers if not row.tool])
    return f'tool-level {tool:.1%}, full-call {full:.1%}, "no tool" {none:.1%}'


def main() -> None:
    recipes = {"edge": EDGE, "cloud": CLOUD}
    parser = argparse.ArgumentParser(description="Rebuild the bundled tool-calling models.")
    parser.add_argument("parts", nargs="+", choices=list(recipes))
    parser.add_argument("--data", type=Path, required=True, help="holds both data sets")
    parser.add_argument("--out", type=Path, default=ASSETS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--validate", action="store_true", help="hold the validation part out and report on it"
    )
    args = parser.parse_args()
    # Sums depend on the number of threads, and so would the weights.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    requests = load_requests(args.data)
    parts = ["train"] if args.validate else ["train", "validation"]
    rows = sorted((row for row in requests if row.part in parts), key=lambda row: row.text)
    if all(row.tool for row in rows):
        parser.error(f"{args.data} has no out-of-scope queries; see the model's card")
    args.out.mkdir(parents=True, exist_ok=True)
    encoder = WordEncoder()
    for part in args.parts:
        torch.manual_seed(args.seed)
        model = build(recipes[part], rows, encoder, args.out)
        if args.validate:
            print(f"{part}:", summary(model, [r for r in requests if r.part == "validation"]))


if __name__ == "__main__":
    main()

"""Reading boxes, judging them by each question, and the confidence derived for it."""

import contextlib
import io
import itertools

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from keepgate import Cascade, ConfigError, RequestError
from keepgate.kinds.boxes.kind import Boxes
from keepgate.kinds.boxes.questions import match
from keepgate.kinds.boxes.reading import MAX_BOXES
from keepgate_models.settings import BoxSettings
from support.commands import answer, refusal, succeed, write_rows
from support.detectors import box
from support.gateway import write_config

ELSEWHERE = (100, 10, 140, 90)


def kind(question="presence", labels=None, **keys):
    return Boxes(BoxSettings(**{"question": question, "classes": ["person"], **keys}), labels)


def configure(folder, policy=None, **boxes):
    edge = {"task": "boxes", "boxes": {"classes": ["person"], **boxes}}
    return write_config(folder / "keepgate.yaml", {"edge": edge, "policy": policy or {"high": 0.8}})


@pytest.mark.parametrize(
    ("given", "label", "right_for"),
    [
        ([], [], "presence count frame"),
        ([box(0.24), box(0.9, "dog")], [], "presence count frame"),
        ([box(0.25)], [box(), box(label="dog")], "presence count frame"),
        ([box(0.9)], [box(corners=ELSEWHERE)], "presence count"),
        ([box(0.9), box(0.8)], [box()], "presence"),
        ([box(0.9)], [box(), box(corners=ELSEWHERE)], "presence"),
        ([box(0.9), box(0.8)], [box(corners=(0, 0, 99, 99), crowd=True)], "presence count frame"),
        ([box(0.24)], [box()], ""),
        ([box(0.9)], [box(label="dog")], ""),
    ],
)
def test_each_question_has_its_own_right_answers(given, label, right_for):
    for question in ("presence", "count", "frame"):
        boxes = kind(question)
        assert boxes.judge(boxes.read(given), boxes.read(label)) == (question in right_for)


def test_tolerance_overlap_and_all_classes():
    assert [kind("count", tolerance=1).judge([box()] * n, [box()] * 2) for n in range(5)] == [
        *(False, True, True, True, False)
    ]
    half = [box(corners=(10, 10, 50, 50))]
    assert [kind("frame", iou=iou).judge(half, [box()]) for iou in (0.5, 0.51)] == [True, False]
    assert not kind(classes=None).judge([box()], [box(), box(label="dog")])


@pytest.mark.parametrize("iou", [0.3, 0.5, 0.75])
def test_matching_agrees_with_pycocotools(iou):
    """On a coarse grid, so that overlaps and scores tie."""
    random, frames = np.random.default_rng(0), range(1, 501)

    def some(frame):
        shapes = random.integers([0, 0, 2, 2], [3, 3, 5, 5], (random.integers(1, 7), 4)).tolist()
        return [{"image_id": frame, "category_id": 1, "bbox": shape, "area": 1} for shape in shapes]

    true = [each | {"iscrowd": int(random.random() < 0.1)} for f in frames for each in some(f)]
    found = [each | {"score": random.integers(1, 5) / 5} for f in frames for each in some(f)]
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {
            "info": {},
            "images": [{"id": frame} for frame in frames],
            "categories": [{"id": 1}],
            "annotations": [each | {"id": at} for at, each in enumerate(true, 1)],
        }
        coco.createIndex()
        theirs = COCOeval(coco, coco.loadRes(found), "bbox")
        theirs.params.iouThrs, theirs.params.areaRng = [iou], [[0, 1e9]]
        theirs.evaluate()

    def ours(boxes, frame):
        return [
            box(each.get("score"), corners=(x, y, x + w, y + h), crowd=each["iscrowd"])
            for each in boxes
            if each["image_id"] == frame
            for x, y, w, h in [each["bbox"]]
        ]

    assert len(theirs.evalImgs) == len(frames)
    for frame, result in zip(frames, theirs.evalImgs, strict=True):
        hits, singles = result["gtMatches"][0] > 0, result["gtIgnore"] == 0
        extra = (result["dtMatches"][0] == 0).sum()
        expected = ((hits & singles).sum(), extra, (~hits & singles).sum())
        assert match(ours(found, frame), ours(true, frame), iou) == expected


@pytest.mark.parametrize(("question", "tolerance"), [("presence", 0), ("count", 1), ("frame", 0)])
def test_confidence_is_the_chance_of_being_right_if_scores_were_chances(question, tolerance):
    boxes = kind(question, classes=None, min_score=0.5, tolerance=tolerance)
    scores = [0.9, 0.6, 0.45, 0.3, 0.2, 0.1]
    sent = [box(s, "ab"[n > 3], (9 * n, 0, 9 * n + 5, 5)) for n, s in enumerate(scores)]
    chance = 0.0
    for real in itertools.product([True, False], repeat=len(sent)):
        right = boxes.judge(boxes.read(sent), list(itertools.compress(sent, real)))
        chance += right * np.prod(np.where(real, scores, 1 - np.array(scores)))
    assert boxes.confidence(sent) == pytest.approx(chance)


def test_confidence_falls_toward_the_cut_off_from_both_sides():
    sure = [kind().confidence([box(score), box(0.25, "dog")]) for score in (0, 0.1, 0.25, 0.7, 1)]
    assert sure == pytest.approx([1, 0.8, 0.5, 0.8, 1])
    assert (kind().confidence([]), kind().confidence([box()])) == (1, None)


@pytest.mark.parametrize(
    "spelt",
    [
        box(0.9, " Person", track=7),
        box(0.9, 0),
        {"name": "person", "confidence": 0.9, "box": {"x1": 10, "y1": 10, "x2": 50, "y2": 90}},
        box(0.9) | {"box": {"xmin": 10, "ymin": 10, "xmax": 50, "ymax": 90}},
    ],
)
def test_other_spellings(spelt):
    assert kind(labels=["person", "dog"]).read([spelt]) == [box(0.9)]


@pytest.mark.parametrize("name", ["cafe\u0301 sign", "caf\xe9\xa0sign", "Caf\xe9_Sign"])
def test_a_class_is_the_same_however_its_accents_and_spaces_are_typed(name):
    read = kind(labels=["person", "caf\xe9 sign"]).read([box(0.9, name)])
    assert read == [box(0.9, "caf\xe9 sign")]


@pytest.mark.parametrize(
    ("question", "value", "cause"),
    [
        ("presence", "person", "is not an answer"),
        ("presence", box(), "is not a list"),
        ("presence", [{"label": "person"}], "is not a box"),
        ("presence", [box(90)], "give 0 to 1"),
        ("presence", [box(float("nan"))], "give 0 to 1"),
        ("presence", [box(label=0)], "the id 0"),
        ("presence", [box(label=None)], "class's name"),
        ("presence", [box(corners=(60, 60, 20, 20))], "not its width and height"),
        ("presence", [box(corners=(0, 0, "9", 9))], "finite numbers"),
        ("presence", [box()] * (MAX_BOXES + 1), "more than 2,000"),
        ("presence", {"people": True}, "each of edge.boxes.classes"),
        ("count", {"person": 10**12}, "more than 2,000"),
        ("count", {"person": True}, "how many"),
        ("frame", {"person": 1}, "needs corners"),
        ("frame", [box() | {"box": None}], "x1, y1, x2, y2"),
    ],
)
def test_what_is_no_answer_is_refused_with_the_cause(question, value, cause):
    with pytest.raises(RequestError, match=cause):
        kind(question).read(value)


def test_an_engine_needs_no_confidence_and_gets_its_firm_boxes_back(tmp_path):
    with Cascade(configure(tmp_path, question="frame")) as cascade:
        frames = [[box(0.95), box(0.01), box(0.3, "dog")], [box(0.2)], []]
        replies = cascade.predict_batch([{"edge": {"prediction": each}} for each in frames])
        assert [reply.outcome for reply in replies] == ["kept", "abstained", "kept"]
        assert replies[0].prediction == [box(0.95), box(0.3, "dog")]
        said = cascade.feedback(replies[0].id, [box(corners=(0.1, 0.1, 0.5, 0.9))])
        assert "fractions" in said.warnings[0]


def test_names_that_would_protect_nothing_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="never finds"):
        kind(labels=["people"])
    config = configure(tmp_path, {"high": 0.8, "always_escalate": ["dog"]})
    assert "classes that are judged" in refusal("check", "-c", config)
    config = write_config(config, {"edge": {"boxes": {}}, "policy": {"high": 1}})
    assert "task: boxes" in refusal("check", "-c", config)


@pytest.mark.slow
def test_an_engines_records_are_tuned_as_they_are_served(tmp_path):
    random = np.random.default_rng(0)
    rows = [
        {"prediction": [box(score)], "label": [box()] * (random.random() < score**2)}
        for score in random.beta(0.3, 0.3, 1500).round(3).tolist()
    ]
    records, config = (
        write_rows(tmp_path / "frames.jsonl", rows),
        configure(tmp_path, min_score=0.7),
    )
    assert "add -c" in refusal("tune", records, "--target", 0.08)
    succeed("tune", records, "--target", 0.08, "-c", config, "--write")
    with Cascade(config) as cascade:
        replies = cascade.predict_batch(
            [{"edge": {"prediction": r["prediction"]}} for r in rows[:999]]
        )
    kept = np.mean([reply.outcome == "kept" for reply in replies])
    replayed = answer("replay", write_rows(records, rows[:999]), "-c", config)
    assert 0.5 < kept < 1 and replayed["kept"] == pytest.approx(kept)

    succeed("export", "-c", config, "-o", tmp_path / "out.csv")
    config.write_text(config.read_text().replace("0.7", "0.6", 1))
    assert "edge.boxes changed since the calibrator" in refusal("check", "-c", config)
    other = configure(tmp_path / "other", question="count")
    assert "score` again" in refusal("tune", tmp_path / "out.csv", "--target", 0.1, "-c", other)
    misspelt = configure(tmp_path / "other", classes=["persons"])
    ran = succeed("report", records, "-c", misspelt)
    assert "check the spelling" in ran.err + ran.out


@pytest.mark.parametrize("feedback", [{"label": {"person": 2}}, {"correct": False}])
def test_a_frame_with_one_of_two_people_is_a_miss_when_counting(tmp_path, feedback):
    config, records = configure(tmp_path, {"high": 0.5}, question="count"), tmp_path / "out.csv"
    with Cascade(config) as cascade:
        for score, count, said in ((0.99, 400, {"correct": True}), (0.5, 100, feedback)):
            replies = cascade.predict_batch([{"edge": {"prediction": [box(score)]}}] * count)
            cascade.feedback_batch([{"id": each.id, **said} for each in replies])
    succeed("export", "-c", config, "-o", records)
    tune = ("tune", records, "-c", config, "--target", 0.4, "--calibrator", "none", "--write")
    succeed(*tune)
    assert answer("replay", records, "-c", config)["kept"] == 1
    succeed(*tune, "--max-miss", "person=0.05")
    assert answer("replay", records, "-c", config)["kept"] == pytest.approx(0.8)


@pytest.mark.parametrize(("question", "missed"), [("presence", 0.2), ("count", 0.4)])
def test_live_misses_follow_the_question(tmp_path, question, missed):
    config = {
        "edge": {"task": "boxes", "boxes": {"question": question, "classes": ["person"]}},
        "policy": {"high": 0.5},
        "monitor": {"max_miss": {"person": 0.05}},
    }
    with Cascade(write_config(tmp_path / "keepgate.yaml", config)) as cascade:
        for count in (0, 1, 2, 2, 3):
            reply = cascade.predict(edge={"prediction": [box(0.99)] * count})
            cascade.feedback(reply.id, {"person": 2})
        found = cascade.stats()["sources"]["truth"]["misses"]["person"]
    assert found["rate"] == pytest.approx(missed)

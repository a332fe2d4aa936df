"""The `warnings` of /v1/stats: why a figure is unknown, or may be misleading."""

from collections.abc import Iterator

from keepgate.core.decision import OUTCOMES
from keepgate.monitor.bursts import errors_come_in_runs
from keepgate.monitor.estimator import MIN_COVERAGE
from keepgate.monitor.figures import LabelSample, Population
from keepgate.monitor.totals import DrawColumn, SumColumn
from keepgate_calibrators.bursts import inputs_repeat

LOW_RESPONSE = 0.8
_NOTABLE_SHARE = 0.01
_HOW_TO_GET_LABELS = {
    "truth": "send labels to /v1/feedback for the replies that have review: true",
    "cloud": "configure a cloud and set audit.rate above 0",
}
_ERRORS = {"truth": "errors", "cloud": "disagreements with the cloud"}
_IF_FEW_RESPOND = {
    "truth": ' Send the labels that users volunteer with "complaint": true, and draw no more than '
    "you can label (review.rate).",
    "cloud": "",
}
_WHY_NEVER_DRAWN = {
    "truth": "review.rate was 0",
    "cloud": "they were local only, or audit.rate was 0",
}


def caveats(population: Population) -> list[dict[str, str]]:
    found = [
        {"source": source, "code": code, "message": message}
        for source, sample in population.samples.items()
        if any(population.counts.values())
        for code, message in _source_caveats(source, sample)
    ]
    if signs := list(_signs_of_bursts(population)):
        message = (
            f"Requests seem to come in bursts: {' and '.join(signs)}. The intervals take them to "
            "be independent, and are too narrow. Give related requests, such as the frames of one "
            "event, the same `episode`."
        )
        found.append({"source": "all", "code": "bursts", "message": message})
    if late := population.excluded_feedback()["late"]:
        message = (
            f"{late} labels came after their decisions had left the window. They are stored, but "
            "enter no figure; lengthen monitor.window to count them."
        )
        found.append({"source": "truth", "code": "late_labels", "message": message})
    if unjudged := round(sum(population.row("truth/unjudged", o, 2)[0] for o in OUTCOMES)):
        message = (
            f"{unjudged} cloud answers were called wrong with no label, which leaves the edge's "
            "other answer unjudged. That widens the intervals of edge error and what-ifs, or "
            "makes them and ECE unknown; send the label instead."
        )
        found.append({"source": "truth", "code": "unjudged_edge", "message": message})
    if failed := round(population.row("cloud/unjudged", "kept", 2)[0]):
        message = (
            f"{failed:,} of autopilot's audits got no answer, and they may be the hard inputs. Its "
            "bound counts them as differences. They widen the interval of kept error against the "
            "cloud, or make it unknown; `keepgate check --cloud` tries the cloud."
        )
        found.append({"source": "cloud", "code": "failed_audits", "message": message})
    truth = population.samples["truth"]
    for name in population.settings.max_miss:
        maybe = round(truth.maybe_missed(name)[SumColumn.COUNT])
        if maybe and truth.miss_rate(name)[1].value is None:
            message = (
                f"The miss rate of {name!r} is unknown: {maybe} answers were called wrong with no "
                "label, and any of them may have been one. Send the label instead."
            )
            found.append({"source": "truth", "code": "unnamed_errors", "message": message})
    return found


def _signs_of_bursts(population: Population) -> Iterator[str]:
    if inputs_repeat(*population.row("repeats", "kept", 3)):
        yield "inputs repeat in a row"
    for source in population.samples:
        spans = population.optional(f"{source}/runs/groups", "kept")
        counts = population.row(f"{source}/runs", "kept", 2)
        if spans is not None and errors_come_in_runs(counts, spans):
            yield f"{_ERRORS[source]} come in runs (as they also do when the traffic changes)"
            break


def _source_caveats(source: str, sample: LabelSample) -> Iterator[tuple[str, str]]:
    remedy = _HOW_TO_GET_LABELS[source]
    if not sample.labels:
        yield "no_labels", f"Without labels, error and ECE are unknown; {remedy}."
        return
    kept = sample.strata["kept"]
    if kept.decisions and not kept.labels:
        yield "no_kept_labels", f"No kept answer has a label, so kept error is unknown; {remedy}."
    unlabelled = [
        name for name, each in sample.strata.items() if each.decisions and not each.labels
    ]
    if sample.coverage < MIN_COVERAGE and unlabelled:
        yield (
            "low_coverage",
            f"ECE and edge error are unknown: {1 - sample.coverage:.0%} of traffic is in outcomes "
            f"with no label ({', '.join(unlabelled)}).",
        )
    for outcome in OUTCOMES:
        stratum, response = sample.strata[outcome], sample.response_rate(outcome)
        # Autopilot's audits stand for kept answers, even before any has been kept.
        if not (stratum.labels and stratum.decisions):
            continue
        if response is not None and response < LOW_RESPONSE:
            yield (
                "low_response",
                f"Only {stratum.labels} of {sample.draws[outcome][DrawColumn.DRAWN]:.0f} "
                f"sampled {outcome} "
                "decisions have a label. The figures hold only if whether a label arrives is "
                f"unrelated to whether the answer was right.{_IF_FEW_RESPOND[source]}",
            )
        unreachable = 1 - sample.draws[outcome][DrawColumn.REACHABLE] / stratum.decisions
        if unreachable >= _NOTABLE_SHARE:
            yield (
                "never_drawn",
                f"{unreachable:.0%} of {outcome} decisions could never get a label "
                f"({_WHY_NEVER_DRAWN[source]}). The figures take them to be like the rest.",
            )

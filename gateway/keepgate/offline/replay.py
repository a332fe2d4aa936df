"""Replaying records through the same `decide` that serves a policy."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from keepgate.cascade.edge import Edge
from keepgate.config.schema import Config
from keepgate.core.errors import RequestError
from keepgate.core.policy import REASON_NAMES, Evidence, Policy, Reason, decide, finite_or_none
from keepgate.data.cells import flags, texts
from keepgate.data.dataset import covered_rows
from keepgate.data.episodes import with_episodes
from keepgate.data.records import Correctness, Records, Source
from keepgate.monitor.estimator import MIN_COVERAGE, STRICT_COVERAGE
from keepgate.monitor.savings import savings_figures
from keepgate_calibrators import CalibrationError, load_calibration
from keepgate_calibrators.scores import Bools
from keepgate_calibrators.two_sample import ErrorSums

JSON_FORMAT = 1
_MAX_SLICES = 50
_SAVINGS_POINTS = 10


@dataclass(frozen=True)
class ReplayFigures:
    """Shares are of all traffic. Errors come from the labelled rows, and are NaN if unknown."""

    rows: int
    labelled_rows: int
    kept: float
    escalated: float
    """Not kept: the cloud is asked."""
    outage_fallback: float
    outage_abstained: float
    kept_error: float
    kept_error_low: float
    kept_error_high: float
    outage_error: float
    """Of the kept and fallback answers together."""
    outage_error_low: float
    outage_error_high: float
    overall_accuracy: float
    """Known only where the cloud's answer is there for every escalated, labelled row."""
    overall_error: float
    """Of the kept answers and the cloud's together."""
    overall_error_low: float
    overall_error_high: float


@dataclass(frozen=True)
class Replay(ReplayFigures):
    format: int
    source: Source
    correctness: Correctness
    policy: dict[str, float | None]
    decisions: dict[str, int]
    """Rows by outcome, if a configured cloud always answers."""
    reasons: dict[str, int]
    slices: dict[str, ReplayFigures]
    savings: dict[str, Any]


def novelty_matches_veto(records: Records, calibrator: Path) -> bool:
    """Whether these are an export whose `novelty` came from this calibrator's veto.

    `tune --write` can carry a veto over to a new calibrator, and leaves the old file beside it.
    """
    if "novelty" not in records.table or "edge_version" not in records.table:
        return False
    veto, digests = load_calibration(calibrator).novelty, []
    for path in {calibrator, *calibrator.parent.glob("calibrator*.json")}:
        with suppress(CalibrationError):
            if (other := load_calibration(path)).novelty == veto:
                digests.append(other.digest)
    versions = texts(records.table, "edge_version").values
    served = (str(version).partition("-")[2] for version in versions)
    return all(short and any(digest.startswith(short) for digest in digests) for short in served)


def with_recorded_novelty(records: Records, edge: Edge) -> Evidence:
    """The evidence, with an export's `novelty` column for the veto, since it has no inputs."""
    assert edge.calibration is not None
    veto, novelty = edge.calibration.novelty, records.numbers("novelty")
    assert veto is not None
    assert novelty is not None
    unvetoed = replace(edge, calibration=structs.replace(edge.calibration, novelty=None))
    return replace(evidence_of(records, unvetoed), novel=~(novelty <= veto.threshold))


def _as_served(records: Records, edge: Edge) -> Evidence | None:
    """The evidence that an export recorded, if this same model and calibrator served it."""
    table, confidence = records.table, records.numbers("calibrated_confidence")
    if confidence is None or "edge_version" not in table or edge.calibration is None:
        return None
    if texts(table, "edge_version").values != [edge.version]:
        return None
    evidence = replace(edge, calibration=None).evidence(records.scores, records.flagged)
    veto, novelty = edge.calibration.novelty, records.numbers("novelty")
    if veto is None:
        return replace(evidence, confidence=confidence)
    if novelty is None:
        return None
    return replace(evidence, confidence=confidence, novel=~(novelty <= veto.threshold))


def evidence_of(records: Records, edge: Edge, calibrator: Path | None = None) -> Evidence:
    """What the policy would know about each row, if this edge had answered it.

    `calibrator` is the file that the edge's calibration came from.
    """
    if records.model_hash not in (None, edge.fingerprint):
        raise RequestError(
            f"{records.table.name} holds the answers of model {records.model_hash}, but the config "
            f"serves {edge.fingerprint}; run `keepgate score` with this config"
        )
    try:
        evidence = edge.evidence(records.scores, records.flagged)
    except CalibrationError as error:
        if (served := _as_served(records, edge)) is None:
            vetoes = edge.calibration is not None and edge.calibration.novelty is not None
            if vetoes and calibrator and novelty_matches_veto(records, calibrator):
                return with_recorded_novelty(records, edge)
            raise RequestError(
                f"{records.table.name} lacks what the config's calibrator needs: {error}. "
                "`keepgate score -o records.npz` writes all of it, also from `export --inputs`"
            ) from error
        evidence = served
    if evidence.margin is None:
        evidence = replace(evidence, margin=records.numbers("margin"))
    return evidence


def reasons_for(
    records: Records, edge: Edge, policy: Policy, calibrator: Path | None = None
) -> NDArray[np.int8]:
    """The policy's `Reason` for each row."""
    if records.predictions is None and (policy.always_escalate or policy.high_by_class):
        raise records.table.missing(
            "prediction", "policy.always_escalate and policy.high_by_class need one."
        )
    return decide(policy, evidence_of(records, edge, calibrator))


def _outcomes(
    records: Records, reasons: NDArray[np.int8], covered: Bools, rows: Bools
) -> ReplayFigures:
    weight = np.ones(len(records)) if records.weight is None else records.weight
    traffic, known = records.traffic_weight, records.known
    kept, served = rows & (reasons == Reason.CONFIDENT), rows & (reasons <= Reason.UNCERTAIN)

    def share(part: Bools) -> float:
        return float(traffic[part].sum() / traffic[rows].sum())

    def error(
        part: Bools, needed: float, correct: Bools = records.correct
    ) -> tuple[float, float, float]:
        if covered[part].sum() < needed * part.sum():
            return math.nan, math.nan, math.nan
        judged = part & known
        episode = None if records.episode is None else records.episode[judged]
        sums = ErrorSums.of(correct[judged], weight[judged], episode)
        return sums.error, *sums.interval

    overall, cloud = (math.nan, math.nan, math.nan), records.cloud_correct
    if cloud is not None and not np.isnan(cloud[rows & ~kept & known]).any():
        overall = error(rows, MIN_COVERAGE, np.where(kept, records.correct, cloud == 1))
    kept_error, outage_error = error(kept, STRICT_COVERAGE), error(served, STRICT_COVERAGE)
    return ReplayFigures(
        rows=int(rows.sum()),
        labelled_rows=int((rows & known).sum()),
        kept=share(kept),
        escalated=share(rows & ~kept),
        outage_fallback=share(served & ~kept),
        outage_abstained=share(rows & ~served),
        kept_error=kept_error[0],
        kept_error_low=kept_error[1],
        kept_error_high=kept_error[2],
        outage_error=outage_error[0],
        outage_error_low=outage_error[1],
        outage_error_high=outage_error[2],
        overall_accuracy=1 - overall[0],
        overall_error=overall[0],
        overall_error_low=overall[1],
        overall_error_high=overall[2],
    )


def _savings(records: Records, kept: Bools, may_leave: Bools, config: Config) -> dict[str, Any]:
    """Counts are of as many requests as there are rows, in the traffic's mix."""
    rows, weight = len(records), records.traffic_weight / records.traffic_weight.mean()
    spend = config.cloud and config.cloud.spend
    # A file does not say how many tokens its rows would take.
    price = spend.per_call if spend and spend.per_call and not spend.by_token else None
    audits = float(weight @ (kept & may_leave)) * config.audit.rate
    over_time = [
        {
            "first_row": int(part[0]) + 1,
            "requests": len(part),
            "kept_share": float(weight[part] @ kept[part] / weight[part].sum()),
        }
        for part in np.array_split(np.arange(rows), min(_SAVINGS_POINTS, rows))
        if weight[part].sum() > 0
    ]
    return {
        "requests": rows,
        "cloud_calls": round(float(weight @ (~kept & may_leave)) + audits),
        **savings_figures(rows, float(weight @ kept), audits, price),
        "over_time": over_time,
    }


def replay(records: Records, edge: Edge, config: Config) -> Replay:
    """`records` may hold rows without labels; they count as traffic."""
    if config.autopilot is not None:
        raise RequestError(
            "autopilot's thresholds move with the cloud's answers, so they cannot be replayed; "
            "use a config with a `policy` and no `autopilot`"
        )
    policy, (records, _) = config.policy, with_episodes(records)
    reasons = reasons_for(records, edge, policy, config.calibrator)
    covered = covered_rows(records.table, records.known, records.source)
    covered &= ~records.in_unlabelled_range()
    counts = np.bincount(reasons, minlength=len(Reason)).tolist()
    may_leave = ~flags(records.table, "local_only") & (config.cloud is not None)
    outcomes = {
        "kept": reasons == Reason.CONFIDENT,
        "escalated": may_leave & (reasons > Reason.CONFIDENT),
        "fallback": ~may_leave & (reasons == Reason.UNCERTAIN),
        "abstained": ~may_leave & (reasons > Reason.UNCERTAIN),
    }
    slices = {}
    if records.slices is not None:
        names = texts(records.table, "slice")
        for code in np.argsort(-np.bincount(names.codes), kind="stable")[:_MAX_SLICES].tolist():
            name = names.values[code] or "(empty)"
            slices[name] = _outcomes(records, reasons, covered, names.codes == code)
    return Replay(
        **vars(_outcomes(records, reasons, covered, np.ones(len(records), bool))),
        format=JSON_FORMAT,
        source=records.source,
        correctness=records.correctness,
        policy={"low": finite_or_none(policy.low), "high": finite_or_none(policy.high)},
        decisions={name: int(rows.sum()) for name, rows in outcomes.items()},
        reasons={name: count for name, count in zip(REASON_NAMES, counts, strict=True) if count},
        slices=slices,
        savings=_savings(records, outcomes["kept"], may_leave, config),
    )

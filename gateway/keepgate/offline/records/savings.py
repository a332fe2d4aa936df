"""What a replayed policy would have saved, against sending every row to the cloud."""

from typing import Any

import numpy as np

from keepgate.config.schema import Config
from keepgate.monitor.savings import worth
from keepgate.offline.records.records import Bools, Records

_POINTS = 10


def savings(records: Records, kept: Bools, may_leave: Bools, config: Config) -> dict[str, Any]:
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
        for part in np.array_split(np.arange(rows), min(_POINTS, rows))
        if weight[part].sum() > 0
    ]
    return {
        "requests": rows,
        "cloud_calls": round(float(weight @ (~kept & may_leave)) + audits),
        **worth(rows, float(weight @ kept), audits, price),
        "over_time": over_time,
    }

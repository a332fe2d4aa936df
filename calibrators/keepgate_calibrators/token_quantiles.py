"""A text's token probabilities as a few numbers, which a calibrator can learn from.

Their product and their mean are both biased by length. Quantiles are not (Gupta et al. 2024).
"""

from collections.abc import Sequence

import numpy as np

from keepgate_calibrators.scores import Floats, Scores

OUTPUT = "token_quantiles"
"""Its name among a model's outputs."""
_PERCENTILES = (0, 10, 25, 50, 75)
FEATURES = (*(f"token_percentile_{each}" for each in _PERCENTILES), "token_count")
_LEAST_PROBABILITY = 1e-6


def summarise(logprobs: Sequence[float]) -> Floats:
    """The percentiles of the probabilities, and then their number. NaN if there are none."""
    if not logprobs:
        return np.full(len(FEATURES), np.nan)
    return np.append(np.percentile(np.exp(logprobs), _PERCENTILES), len(logprobs))


def token_features(scores: Scores) -> Floats | None:
    """(n, FEATURES), or None if the scores have no token quantiles."""
    found = scores.outputs.get(OUTPUT)
    if found is None or found.shape[1:] != (len(FEATURES),):
        return None
    features: Floats = np.log(np.maximum(found, _LEAST_PROBABILITY), dtype=np.float64)
    return features

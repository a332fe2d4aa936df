# The demo's policy, from `keepgate tune --target 0.05 --novelty input --write`
# on 5,000 held-out Fashion-MNIST training images.
policy:
  high: 0.7581  # keep the edge answer at or above this calibrated confidence
  low: 0.5502  # serve it at or above this when the cloud cannot answer
guard:
  limit: 0.05  # the error budget of kept answers
  source: truth
calibrator: calibrator-6d5d9ba5b9c5.json

# Edit this while the stack runs: a change applies within 2 s.
edge:
  model: /models/fashion-relu.onnx
  scores: logits
  labels: [t-shirt, trouser, pullover, dress, coat, sandal, shirt, sneaker, bag, ankle-boot]
# The demo's calibrator, and the thresholds that were certified with it.
calibrator: /calibration/calibrator-6d5d9ba5b9c5.json
policy: {low: 0.5502, high: 0.7581}
cloud: {kind: json, url: "http://cloud:8000/v1/predict", deadline: 2s}
audit: {rate: 0.1}
review: {rate: 0.5}
monitor: {window: 15m}
guard: {source: truth, limit: 0.05, action: adapt}
hub: {url: "http://hub:8000", device: gateway, tags: {site: compose}, inputs: review}
ledger:
  url: "sqlite:////var/lib/keepgate/gateway.db"
  store_inputs: true
  max_age: 30m
  max_age_labelled: 30m

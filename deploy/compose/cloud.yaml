# A stand-in cloud: a second keepgate that keeps every answer of the larger model.
edge:
  model: /models/fashion-cnn.onnx
  scores: logits
  labels: [t-shirt, trouser, pullover, dress, coat, sandal, shirt, sneaker, bag, ankle-boot]
policy: {low: 0, high: 0}
ledger: {url: "sqlite:////var/lib/keepgate/cloud.db", store_logits: false, max_age: 1h}

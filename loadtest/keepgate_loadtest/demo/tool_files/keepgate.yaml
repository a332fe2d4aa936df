# The tools demo's policy, from `keepgate tune --target 0.1 --write`
# on requests that the model was not trained on. A target of 0.05 cannot be certified on them.
edge:
  model: home-tools.onnx
  task: tools
  catalog: home-tools.catalog.json
policy:
  high: 0.7781  # keep the edge answer at or above this calibrated confidence
  low: 0.4876  # serve it at or above this when the cloud cannot answer
  # These spend money or speak for the user, so the edge alone never decides them.
  always_escalate: [email_sendemail, social_post, takeaway_order, transport_ticket]
guard:
  limit: 0.1  # the error budget of kept answers
  source: truth
  correctness: call
calibrator: calibrator-b7531d80cd47.json

# Synthetic.
edge:
  plugin: synthetic.py:Overconfident
policy:
  high: 0.54346
  low: 0.0
calibrator: calibrator-51c228f17e87.json
guard: {limit: 0.27, source: truth}

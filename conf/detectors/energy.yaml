energy:
  _target_: oodlab.detectors.Energy
  temperature: 1

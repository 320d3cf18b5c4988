odin:
  _target_: oodlab.detectors.Odin
  temperature: 1000
  epsilon: ${oc.select:data.hints.odin_epsilon,0.0014}

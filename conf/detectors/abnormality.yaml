# Its network and training are set under `abnormality`.
abnormality:
  _target_: oodlab.detectors.Abnormality

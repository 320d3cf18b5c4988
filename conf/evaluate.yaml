defaults:
  - common
  - _self_

defaults:
  - common
  - _self_

tune:
  exhaustive: false # true measures every point of ODIN's grid, where the default estimates most
  grid: {} # other values to try: '+tune.grid.odin.epsilon=[0,0.01,0.02]'

defaults:
  - common
  - _self_

resume: null # a run directory: an unfinished run continues in it, a finished one in a new directory

# A process for each GPU. With none, two processes share the CPU. See docs/clusters.md.
defaults:
  - auto
  - _self_

strategy: ddp
devices: auto
num_nodes: 1

oodlab_format: 1
run: null
weights: null
split: test
seed: 0
metric: fpr95
limit: 200
batch_size: null
precision: float32
data_dir: null
data:
  path: null
  unknown_classes: []
  trained_elsewhere: false
  all_held_out: false
  name: digits
  split_seed: 0
  hints:
    mean: 0.305
    std: 0.376
    flip: false
guard:
  detector: null
  accept: 0.95
  error_rate: null
cache:
  dir: null
  max_gb: 2
model:
  architecture: densenet
  options:
    depth: 10
    growth: 4
  size: 32
  mean: 0.305
  std: 0.376
  crop_fraction: null
  interpolation: null
  classes: null
  head: null
  features: null
  trainable: all
  recipe:
    outliers: null
    outlier_weight: 0.5
    outlier_count: null
    logit_norm: null
    label_smoothing: 0.0
    epochs: 300
    batch_size: 20
    optimizer: sgd
    lr: 0.1
    momentum: 0.9
    nesterov: true
    weight_decay: 0.0001
    schedule: steps
    drops_at:
    - 0.5
    - 0.75
    crop_padding: 0
    flip: false
  hints:
    decoder_layer: trans2
ood:
  name: demo
  test:
  - letters
  - uniform
  validation:
  - symbols
  near:
  - letters
  far:
  - photo_patches
  id_images: all
detectors:
  msp:
    _target_: oodlab.detectors.MaxSoftmax
  odin:
    _target_: oodlab.detectors.Odin
    temperature: 1000
    epsilon: 0.0014
  auto:
    _target_: oodlab.detectors.Auto
    bank_size: 100
    early: null
    late: null
    encoder: null
    encoder_size: null
abnormality:
  layer: trans2
  summarise: true
  dropout: 0.1
  held_out: 5000
  least_steps: 20
  clean: 64
  distortions:
    noise:
      count: 3
      sigma:
      - 0.2
      - 1.2
    blur:
      count: 4
      sigma:
      - 1.5
      - 5.0
    inversion:
      count: 1
    contrast:
      count: 6
      factor:
      - 0.2
      - 0.6
    rotation:
      count: 14
      symmetric:
      - 0
    mirror:
      count: 10
      symmetric:
      - 0
      - 1
      - 8
    upside_down:
      count: 6
      symmetric:
      - 0
      - 1
      - 3
      - 8
    elastic:
      count: 14
      strength:
      - 0.12
      - 0.3
    shuffled_patches:
      count: 6
      grids:
      - 2
      - 3
      - 4
    splice:
      count: 6
    overlay:
      count: 2
  outliers: null
  outlier_count: 32
  decoder:
    epochs: 10
    batch_size: 64
    optimizer: adam
    lr: 0.003
    schedule: cosine
  red:
    epochs: 10
    optimizer: adam
    lr: 0.001
    schedule: cosine
trainer:
  accelerator: auto
  devices: 1
  max_epochs: 12
  precision: 32-true
  log_every_n_steps: 50
  num_sanity_val_steps: 0
logger:
  kind: csv
origin:
  weights: null
  max_epochs: 12

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: format_1_sweep
    subdir: ${hydra.job.num}
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: ${hydra.job.name}
    header: '${hydra.help.app_name} is powered by Hydra.

      '
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

      '
    template: '${hydra.help.header}

      == Configuration groups ==

      Compose your configuration from those groups (group=option)


      $APP_CONFIG_GROUPS


      == Config ==

      Override anything in the config (foo.bar=value)


      $CONFIG


      ${hydra.help.footer}

      '
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  env: {}
  mode: MULTIRUN
  searchpath: []
  callbacks:
    sweep_start:
      _target_: oodlab.cli.multirun.SweepStart
  output_subdir: null
  overrides:
    hydra:
    - hydra.sweep.dir=format_1_sweep
    - hydra.mode=MULTIRUN
    task:
    - limit=200
    - ood.test=[uniform]
    - model.options.widths=[16,16]
    - model.recipe.batch_size=20
    - model.recipe.lr=0.01
    - trainer.max_epochs=4
    - seed=0,1,2
  job:
    name: ${hydra.job.config_name}
    chdir: null
    override_dirname: limit=200,model.options.widths=[16,16],model.recipe.batch_size=20,model.recipe.lr=0.01,ood.test=[uniform],seed=0,1,2,trainer.max_epochs=4
    id: ???
    num: ???
    config_name: train
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: .
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: oodlab.conf
      schema: pkg
      provider: main
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      experiment: null
      analysis: null
      logger: csv
      trainer: auto
      data: digits
      abnormality: strong
      ood: demo
      model: mlp
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: none
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: basic
      hydra/launcher: basic
      hydra/output: default
  verbose: false
run: null
weights: null
split: test
seed: 0
metric: fpr95
limit: 200
batch_size: null
precision: float32
data_dir: null
trust_code: false
data:
  path: null
  unknown_classes: []
  trained_elsewhere: null
  all_held_out: false
  name: digits
  split_seed: ${seed}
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
  architecture: mlp
  options:
    widths:
    - 16
    - 16
    scaled_init: true
  size: null
  mean: 0
  std: 1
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
    epochs: 30
    batch_size: 20
    optimizer: adam
    lr: 0.01
    weight_decay: 1.0e-05
    decayed: hidden_weights
    schedule: steps
    drops_at:
    - 0.6666
  hints:
    decoder_layer: hidden.1
ood:
  name: demo
  test:
  - uniform
  validation: symbols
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
    epsilon: ${oc.select:data.hints.odin_epsilon,0.0014}
abnormality:
  layer: ${oc.select:model.hints.decoder_layer,null}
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
  max_epochs: 4
  precision: auto
  log_every_n_steps: 50
  num_sanity_val_steps: 0
logger:
  kind: csv
resume: null

# What train, evaluate and tune share. Each data set brings its own default model, suite and detectors.
defaults:
  - _self_
  - data: digits
  - trainer: auto
  - logger: csv
  - callbacks: null
  - analysis: null
  - experiment: null
  - debug: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

run: null # an earlier run's directory: its model, and its settings for whatever is not given again
weights: null # a .safetensors, .pth or .ckpt file
split: test # or val
seed: 0
metric: fpr95 # what a sweep or tune chooses by
limit: null # at most this many images of every split and set
batch_size: null # for scoring; null suits it to the device
precision: float32 # for scoring; float16 (CUDA) and bfloat16 are faster, and ignored on a device that lacks them
num_workers: 0 # worker processes of the training loader
data_dir: null # null is $OODLAB_DATA_DIR, else the user's cache directory
trust_code: false # whether run= and resume= may import the custom code that the stored config names

data: # for data=folder
  path: null # class directories (within train, val and test or not), a CSV of paths and labels, or an .npz file
  layout: auto # or classes or splits: what the subdirectories of an ambiguous path are
  unknown_classes: [] # held out, and tested as OOD
  trained_elsewhere: null # whether the model has seen the train split; null is true for outside weights
  all_held_out: false # true tests a trained model on unsplit data, keeping none of it for training
  group: null # a CSV column, or a regular expression on the path: the patient, video or burst that stays in one split
  detect_near_duplicates: true # false keeps only exact copies together, and decodes over 20,000 files lazily

guard: # what `oodlab predict` uses
  detector: null # null is auto if it is listed, else the first
  accept: 0.95 # the fraction of known images to accept; null writes no guard
  error_rate: null # if set, also flag predictions, so that this fraction of the unflagged ones is wrong
  neighbors: null # store the training images' features and file names, to name the nearest; null is true on your own data
  thumbnails: false # also store their thumbnails, which anyone who has the guard can view

cache: # of logits, features and gradient signs
  dir: null # null is $OODLAB_CACHE_DIR, else the user's cache directory
  max_gb: 2 # 0 turns it off

hydra:
  # To the microsecond, so that runs started together get different directories.
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
  output_subdir: null
  job:
    name: ${hydra.job.config_name}
  callbacks:
    sweep:
      _target_: oodlab.cli.multirun.SweepCallback

# What every model has. A null is left to the model's library, or to the data.
architecture: ???
options: {} # the network's own arguments
size: null # one number, or [height, width]
mean: null # one number or one a channel, for pixels that run from 0 to 1
std: null
crop_fraction: null # the center that is kept after resizing
max_aspect_ratio: 1.8 # a more elongated image is resized whole instead of cropped; null always crops
interpolation: null
value_range: null # [black, white] of data that is not 8-bit; null is estimated from the training split
fourth_band: null # alpha or ignore, for arrays with 4 channels
classes: null # of outside weights, in the order of their outputs: a list, or a file with one a line
head: null # the last layer's name, if it is not found by itself
features: null # a layer whose output is the features, in place of the head's input
weights_key: null # the entry of weights=FILE to load, if it has several, such as state_dict_ema
weights_recipe: null # a name for how weights=FILE was trained: files with the same name count as seeds
trainable: all # or head: a new head on frozen features
cross_fit: false # with trainable=head and data=folder: fit to every image, and calibrate and test out-of-fold
recipe: # for trainable=all; each model adds its optimizer and schedule, as a short name or a _target_ node
  loss: null # a _target_ node, called with (logits, labels); null is cross-entropy
  transform: null # a _target_ node, called with each training image
  schedule_interval: epoch # or step: when a _target_ schedule advances
  outliers: null # Outlier Exposure, to a built-in set, a directory or an .npz file
  outlier_weight: 0.5
  outlier_count: null # outliers added to each batch; null is the batch size
  logit_norm: null # LogitNorm's temperature; its paper uses 0.04 on CIFAR-10
  label_smoothing: 0.0

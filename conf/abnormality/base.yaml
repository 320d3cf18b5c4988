# What the recipes share. Choose paper, strong or natural.
layer: ${oc.select:model.hints.decoder_layer,null} # the classifier's layer that the decoder reads
summarise: true # sorted logits and a coarse log residual, in place of the raw ones
dropout: 0.0
held_out: 5000 # training images kept from phase one; at most a tenth
least_steps: 20 # in an epoch of the red layers, however few the images
clean: 64 # images in a batch; the distortions add theirs
distortions: {}
outliers: null # real abnormal images: a directory, an .npz file or a built-in set
outlier_count: 32
decoder: # only for a classifier that is already trained
  epochs: 10
  batch_size: 64
  optimizer: adam
  lr: 0.003
  schedule: cosine
red:
  epochs: 15
  optimizer: adam
  lr: 0.001
  schedule: cosine

name: hendrycks_mnist
test: [omniglot, notmnist, cifar10_bw, gaussian, uniform]
validation: [texture_patches, glyphs]
recipes:
  gaussian: gaussian_unclipped
id_images: correct

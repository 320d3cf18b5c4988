# iSUN holds SUN's images. Where it cannot be had: 'ood.test=[places,gaussian]'.
name: hendrycks_cifar
test: [isun, gaussian]
validation: null
recipes:
  gaussian: gaussian_around_mean
id_images: correct

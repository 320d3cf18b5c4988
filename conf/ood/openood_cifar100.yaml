# OpenOOD v1.5's sets for CIFAR-100.
name: openood_cifar100
hints:
  root: ${data.path} # the directory that holds benchmark_imglist
  lists: ${ood.hints.root}/benchmark_imglist/cifar100
test:
  - ${ood.hints.lists}/test_cifar10.txt
  - ${ood.hints.lists}/test_tin.txt
  - ${ood.hints.lists}/test_mnist.txt
  - ${ood.hints.lists}/test_svhn.txt
  - ${ood.hints.lists}/test_texture.txt
  - ${ood.hints.lists}/test_places365.txt
validation: ${ood.hints.lists}/val_tin.txt
near: [cifar10, tin]
far: [mnist, svhn, texture, places365]
id_images: all

# OpenOOD v1.5's sets for CIFAR-10.
name: openood_cifar10
hints:
  root: ${data.path} # the directory that holds benchmark_imglist
  lists: ${ood.hints.root}/benchmark_imglist/cifar10
test:
  - ${ood.hints.lists}/test_cifar100.txt
  - ${ood.hints.lists}/test_tin.txt
  - ${ood.hints.lists}/test_mnist.txt
  - ${ood.hints.lists}/test_svhn.txt
  - ${ood.hints.lists}/test_texture.txt
  - ${ood.hints.lists}/test_places365.txt
validation: ${ood.hints.lists}/val_tin.txt
near: [cifar100, tin]
far: [mnist, svhn, texture, places365]
id_images: all

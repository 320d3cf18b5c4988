# OpenOOD v1.5's sets for ImageNet-1K.
name: openood_imagenet
hints:
  root: ${data.path} # the directory that holds benchmark_imglist
  lists: ${ood.hints.root}/benchmark_imglist/imagenet
test:
  - ${ood.hints.lists}/test_ssb_hard.txt
  - ${ood.hints.lists}/test_ninco.txt
  - ${ood.hints.lists}/test_inaturalist.txt
  - ${ood.hints.lists}/test_textures.txt
  - ${ood.hints.lists}/test_openimage_o.txt
validation: ${ood.hints.lists}/val_openimage_o.txt
near: [ssb_hard, ninco]
far: [inaturalist, textures, openimage_o]
id_images: all

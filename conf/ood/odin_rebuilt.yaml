# ODIN's sets rebuilt from Tiny ImageNet, with the black frame and the aliasing of the authors' archives.
name: odin_rebuilt
test: [tinyimagenet_crop, tinyimagenet_resize, uniform, gaussian]
validation: places
recipes:
  places: places_nearest
id_images: all

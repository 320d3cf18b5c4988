# The ODIN authors' own image archives.
name: odin
test: [tinyimagenet_crop, tinyimagenet_resize, lsun_crop, lsun_resize, uniform, gaussian]
validation: isun
recipes:
  tinyimagenet_crop: odin_tinyimagenet_crop
  tinyimagenet_resize: odin_tinyimagenet_resize
id_images: all

# Made on the spot, with no download.
name: demo
test: [letters, photo_patches, uniform, gaussian]
validation: symbols
near: [letters]
far: [photo_patches]
id_images: all

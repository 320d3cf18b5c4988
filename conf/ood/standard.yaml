# Antialiased sets, with no artefact for a detector to pick up.
name: standard
test: ["${oc.select:data.hints.other_cifar,cifar100}", tinyimagenet, textures, mnist, uniform, gaussian]
validation: places
near: [cifar10, cifar100, tinyimagenet, cifar10_train, cifar100_train]
far: [textures, mnist, places, svhn]
id_images: all # or correct

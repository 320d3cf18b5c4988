# For data with no OOD images at hand. Name real ones with 'ood.test=[FOLDER]'.
name: noise
test: [uniform, gaussian]
validation: null
id_images: all

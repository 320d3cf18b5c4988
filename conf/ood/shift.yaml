# Unknown domains: the ID images under each corruption at each grade. The results are in shift.csv.
name: shift
test: []
validation: null # split=val corrupts the validation images
corruptions: [noise, blur, jpeg, contrast]
grades: [1, 2, 3, 4, 5]
id_images: all

# Images in one folder for each class.
_target_: isotrain.data.images.images
path: null  # a folder of class folders, or one that holds train/ and val/; null: built-in shapes
val_path: null  # a separate validation folder; replaces val_fraction
val_fraction: 0.1  # the share of the images that is held out
size: 32  # pixels; each image is scaled and cropped to a square
shift: 0.125  # in training, move each image at random by up to this share of its size
flip: true  # in training, mirror half of the images

# Images in one folder for each class.
_target_: isotrain.data.images.images
path: null  # a folder of class folders, or one that holds train/ and val/; null: built-in shapes
val_path: null  # a separate validation folder; replaces val_fraction
test_path: null  # data for `eval --split test` and `predict`; training never reads it
val_fraction: 0.1  # the share of the images that is held out
folds: null  # cross-validation: the number of parts; replaces val_fraction
fold: 0  # the part that is held out, from 0
split_method: stable  # stable: an image keeps its side as the data grows; shuffled: an exact share
keep_overlap: false  # true: also train on images that are in the validation or test data
size: 32  # pixels; each image is scaled and cropped to a square
shift: 0.125  # in training, move each image at random by up to this share of its size
flip: false  # true: in training, mirror half of the images, as suits photos but not letters

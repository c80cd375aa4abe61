# A small residual image classifier, for data=images.
_target_: isotrain.models.resnet.ResNet
widths: [16, 32, 64]  # channels of each stage; every stage after the first halves the image
depth: 1  # blocks per stage

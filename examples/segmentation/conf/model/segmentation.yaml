_target_: segmentation.Segmenter
width: 16

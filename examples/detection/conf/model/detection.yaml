_target_: detection.Detector
width: 48
layers: 2

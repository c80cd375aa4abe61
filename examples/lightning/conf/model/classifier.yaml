_target_: classifier.Classifier
width: 32

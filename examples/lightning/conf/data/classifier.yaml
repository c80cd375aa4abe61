_target_: classifier.splits

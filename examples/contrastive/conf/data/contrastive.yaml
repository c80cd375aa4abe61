_target_: contrastive.Boxes

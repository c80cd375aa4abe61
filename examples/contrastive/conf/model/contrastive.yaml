_target_: contrastive.TwoTowers
width: 32  # of an embedding

_target_: isotrain.models.Supervised
network:  # any nn.Module; `features` comes from the data's info
  _target_: regression.MLP
  width: 64  # units per layer
  layers: 2  # residual layers
loss:  # a function of (outputs, targets), or a module such as torch.nn.MSELoss
  _target_: regression.pinball
  _partial_: true  # hand over the function; do not call it now
  quantile: 0.5  # the median
metrics:  # each sees the whole validation set
  r2:  # logged as val/r2
    _target_: regression.r2
    _partial_: true  # as for the loss

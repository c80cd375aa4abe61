# Muon for hidden matrices (4 bytes of state per parameter) and AdamW for the rest.
_target_: isotrain.optim.muon.Muon
# The peak rate of both parts, since Muon's update is scaled to the size of AdamW's.
lr: ${oc.select:model._lr_,1.0e-2}  # a pretrained model brings a gentler one
weight_decay: 0.1  # decoupled; biases and norms get none
momentum: 0.9      # Muon's momentum, and AdamW's first beta
beta2: 0.95        # AdamW's second beta
eps: 1.0e-8        # keeps AdamW's denominator above zero
ns_steps: 5        # Newton-Schulz iterations for each matrix

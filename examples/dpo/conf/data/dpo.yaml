_target_: dpo.preferences
size: 4000

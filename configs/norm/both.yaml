names: [fused, torch] # the sides that train: fused, torch or both

names: [fused]

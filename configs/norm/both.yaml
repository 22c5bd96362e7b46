names: [fused, torch]

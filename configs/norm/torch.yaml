names: [torch]

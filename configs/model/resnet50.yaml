name: resnet
width: 64
depths: [3, 4, 6, 3]
bottleneck: true
large_stem: true

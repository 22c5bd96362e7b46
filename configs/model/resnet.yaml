name: resnet
width: 32
depths: [1, 1]
bottleneck: false
large_stem: false     # a 7x7 convolution and pooling, for large images

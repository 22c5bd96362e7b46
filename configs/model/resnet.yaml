name: resnet
width: 32             # channels of the first stage
depths: [1, 1]        # blocks in each stage
bottleneck: false     # true gives a block three convolutions, as in ResNet-50
large_stem: false     # true starts with a 7x7 convolution and pooling, for large images

name: mobilenet       # the built-in family: mobilenet, resnet, mlp or gpt
width: 8              # channels between the blocks
blocks: 3             # inverted residual blocks
expansion: 4          # how many times wider a block is inside
side: 16              # of the images that the blocks work on

name: mlp
width: 256

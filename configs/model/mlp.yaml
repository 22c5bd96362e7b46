name: mlp
width: 256            # of the hidden layer

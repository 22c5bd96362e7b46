name: gpt
width: 64             # of the residual stream
layers: 2             # transformer blocks
heads: 4              # of attention; must divide the width

name: gpt
width: 768
layers: 12
heads: 12

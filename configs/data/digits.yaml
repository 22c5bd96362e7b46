name: digits
offset: 0.0           # added to every pixel, which runs from 0 to 16
noise: 0.0

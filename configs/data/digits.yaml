name: digits          # the reader; choose it with data=
offset: 0.0           # added to every pixel, which runs from 0 to 16
noise: 0.0            # the standard deviation of noise that is added
size: null            # the side to which the device enlarges the images, which have 8

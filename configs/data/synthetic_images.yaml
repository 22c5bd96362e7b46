name: synthetic_images
size: 224             # the side of an image
classes: 1000         # how many labels there are

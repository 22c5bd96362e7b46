name: synthetic_images
size: 224
classes: 1000

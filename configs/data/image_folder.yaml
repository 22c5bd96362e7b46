name: image_folder
path: ???             # one folder for each class; or train/ and val/ that hold such folders
size: 32              # images are scaled and cropped to this side

_target_: fusednorm.train.libraries.from_huggingface
name: microsoft/resnet-50 # a hub name or a folder: an image classifier, or for text a causal language model
pretrained: false     # true downloads its weights
size: null            # images are scaled to this side
classes: data.classes # outputs of the last layer
is_text: data.is_text # which of the two kinds it is
white: data.white     # a white pixel, for the normalisation that pretrained weights expect; null does without

_target_: fusednorm.train.libraries.from_timm
name: resnet18        # any name of timm.list_models()
pretrained: false     # true downloads its weights
size: null            # images are scaled to this side
classes: data.classes # outputs of the last layer
white: data.white     # a white pixel, for the normalisation that pretrained weights expect; null does without

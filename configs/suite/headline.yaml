ops: [var_mean, layer_norm, add_layer_norm, rms_norm, batch_norm, batch_norm_add_relu, group_norm_silu]
shapes: [gpt2, llama, resnet50_1_nchw, resnet50_3_nhwc, unet_1_nhwc]
dtypes: [bf16, fp16]  # cuDNN takes float16 BatchNorm, but not bfloat16
modes: [train]        # forward; train is forward plus backward
rounds: 15

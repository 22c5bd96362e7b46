defaults:
  - _self_
  - suite: headline

task: speed           # speed, models, host, tune, accuracy or coverage
device: auto          # auto, cpu or cuda
rounds: ${suite.rounds}   # timed samples of each contender, taken in turns; an interval needs 6
ops: ${suite.ops}         # names from the list below; * is a wildcard in any list
shapes: ${suite.shapes}   # names from below, or sizes like 8x512x576; add _nhwc for channels_last, _g16 for 16 groups
dtypes: ${suite.dtypes}   # any of bf16, fp16, fp32
modes: ${suite.modes}     # any of forward, train (forward plus backward)
contenders: [fused, torch, compile, liger]   # any of these; Liger needs a GPU
cache_mb: 128         # inputs rotate through this much memory, so that no call finds its own in cache
models: ["*"]         # for task=models: names from the list below
setups: ["*"]         # for task=models: names from the list below; graphs and Liger need a GPU
precision: bf16-mixed # for task=models: bf16-mixed or 32-true
batch_size: null      # for task=models: null takes one that suits the model and the device
channels_last: false  # for task=models: images and convolutions' weights take that layout
largest_batch: false  # for task=models, on a GPU: also find the largest batch that fits
save: true            # for task=tune: false only reports the rules that win

hydra:
  job:
    name: bench
    chdir: false
  job_logging:
    loggers:
      fusednorm:
        level: WARNING  # hydra.verbose=fusednorm shows what is fused
  help:
    app_name: fusednorm-bench
    template: |
      fusednorm-bench times fusednorm against torch eager, torch.compile, Liger and a plain copy.
      It exits non-zero if fusednorm fails or gives a wrong result.

      == Examples ==
      fusednorm-bench                                  the headline suite
      fusednorm-bench suite=full 'contenders=[fused,torch]'
      fusednorm-bench 'ops=[layer_norm]' 'shapes=[width*]' 'dtypes=[bf16]'
      fusednorm-bench 'shapes=[8x512x576]'             your own shape
      fusednorm-bench task=models 'models=[resnet50]'  whole training steps
      fusednorm-bench task=host                        the cost of calling a tiny module
      fusednorm-bench task=tune                        find and save the best launch rules for this GPU
      fusednorm-bench task=tune 'shapes=[8x512x576]'   tune them for your own shapes
      fusednorm-bench task=accuracy                    error against the data's offset
      fusednorm-bench task=coverage                    the norms of installed libraries that convert reaches

      suite=headline, full or smoke sets the keys that refer to it. --cfg job --resolve shows their values.

      ${fusednorm_help:}

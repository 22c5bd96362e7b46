defaults:
  - _self_
  - model: mobilenet
  - data: digits
  - norm: both
  - trainer: default
  - experiment: null

seeds: [0]            # one training for each; with two or more, the verdict uses torch's own spread
batch_size: 128       # for each process
channels_last: false  # true lays out images and convolutions as NHWC
compile: false        # true runs both sides under plain torch.compile
one_liners: [convert, recompute] # for the fused side; add backend to fuse. null gives a built-in model hand-placed fusions
resume: null          # the folder of an interrupted run
init_from: null       # a checkpoint, of either norm, to take the weights from

optimizer:
  lr: null            # AdamW's highest rate, with warm-up and cosine decay; null is 0.005, or 0.0002 if pretrained
  weight_decay: 0.05  # AdamW's

timing:
  warmup_steps: 5     # steps that are not timed
  steps: 30           # timed steps of each side, taken in turns; an interval needs 6

verdict:
  tolerance: 0.05     # allowed gap in validation loss with one seed
  spreads: 2.0        # allowed gap with several, in standard deviations of torch's loss
  floor: 0.01         # the gap that is allowed however small that spread is
  allow_better: false # true lets any lower loss than torch's pass

hydra:
  job:
    name: train
    chdir: false
  job_logging:
    loggers:
      fusednorm:
        level: WARNING  # hydra.verbose=fusednorm shows what is fused
  help:
    app_name: fusednorm-train
    template: |
      fusednorm-train trains one model with fusednorm and with torch.nn, from the same weights on the
      same batches, and compares convergence, speed and memory. It exits non-zero if a check fails.

      == Examples ==
      fusednorm-train                                        a small MobileNet on digits; on a GPU, experiment=gpu
      fusednorm-train experiment=gpt 'seeds=[0,1,2]'         a small GPT, judged over three seeds
      fusednorm-train trainer.precision=bf16-mixed channels_last=true compile=true
      fusednorm-train experiment=gpt data=text data.path=book.txt
      fusednorm-train data=image_folder data.path=photos
      fusednorm-train model=timm model.name=resnet18 model.pretrained=true model.size=32
      fusednorm-train model=custom model._target_=my_models.Net +model.num_classes=data.classes
      fusednorm-train trainer=ddp trainer.devices=2
      fusednorm-train resume=outputs/DATE/TIME
      fusednorm-train --multirun trainer.precision=32-true,bf16-mixed

      == Groups (group=option) ==
      $APP_CONFIG_GROUPS
      (suite belongs to fusednorm-bench.)

      ${fusednorm_help:}

defaults:
  - _self_
  - suite: headline

task: speed           # speed, host (tiny modules), sweep (Triton launch rules), accuracy, memory or coverage
device: auto          # auto, cpu or cuda
ops: ${suite.ops}
shapes: ${suite.shapes}   # names, with * as a wildcard
dtypes: ${suite.dtypes}
modes: ${suite.modes}
contenders: [fused, torch, compile, liger]
rounds: ${suite.rounds}   # timed samples of each contender, taken in turns
cache_mb: 128         # inputs rotate through this much memory, so that no call finds its own in cache
models: ["*"]         # for task=models: names from the list below
setups: ["*"]         # for task=models: torch, convert, fused, recompute, checkpointing, compile, compile_convert
precision: bf16-mixed # for task=models: bf16-mixed or 32-true
batch_size: null      # for task=models: null takes one that suits the model and the device

hydra:
  job:
    name: bench
    chdir: false
  help:
    app_name: fusednorm-bench
    template: |
      fusednorm-bench times fusednorm against torch eager, torch.compile, Liger and a plain copy.
      It exits non-zero if fusednorm fails or gives a wrong result.

      == Examples ==
      fusednorm-bench                                  the headline suite
      fusednorm-bench suite=full 'contenders=[fused,torch]'
      fusednorm-bench 'ops=[layer_norm]' 'shapes=[width*]' 'dtypes=[bf16]'
      fusednorm-bench task=host                        the cost of calling a tiny module
      fusednorm-bench task=sweep                       try other Triton launch rules on this GPU
      fusednorm-bench task=accuracy                    error against the data's offset
      fusednorm-bench task=memory                      bytes saved for backward by a block
      fusednorm-bench task=coverage                    the norms of installed libraries that convert reaches

      Suites: headline, full, smoke.

      == Settings (key=value) ==
      $CONFIG

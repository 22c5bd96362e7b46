# Small enough for Triton's interpreter.
ops: ["*"]
shapes: [tiny*]
dtypes: [fp32]
modes: [forward, train]
rounds: 2

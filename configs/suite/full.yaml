ops: ["*"]
shapes: ["*"]
dtypes: [bf16, fp16, fp32]
modes: [forward, train]
rounds: 9

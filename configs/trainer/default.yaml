accelerator: auto     # auto, cpu or gpu
devices: 1            # processes on each node
num_nodes: 1          # machines; above 1 needs torchrun or srun
precision: 32-true    # 32-true, bf16-mixed, bf16-true or 16-mixed
max_steps: 150        # optimizer steps in all
eval_every: 25        # steps between validations, each followed by a checkpoint
workers: 0            # DataLoader processes

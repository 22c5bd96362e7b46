_target_: ???         # a class or function that returns an nn.Module; give arguments as +model.NAME=VALUE

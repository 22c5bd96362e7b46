name: cifar10
path: data            # downloaded here if missing

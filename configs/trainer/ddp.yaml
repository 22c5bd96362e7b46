defaults:
  - default
  - _self_

devices: 2

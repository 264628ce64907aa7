defaults:
  - /recipe

name: pretrained
backbone: resnet18.a1_in1k  # any of timm's names, hf-hub:owner/name, or a folder
frozen: false               # true trains only the last layer, on features that are computed once
backbone_lr: 0.03           # the share of lr at which the backbone learns
head: layer_norm            # or linear

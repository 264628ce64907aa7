defaults:
  - /recipe

name: pretrained
backbone: resnet18.a1_in1k  # any of timm's names, hf-hub:owner/name, or a folder
frozen: false               # true trains only the last layer, on features that are computed once
backbone_lr: null           # its share of lr; null is 0.3 if it has batch norm, and else 0.003
head: layer_norm            # or linear, or godin

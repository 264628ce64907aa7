path: ???           # a folder of classes or of splits, a table of labels, an .npz or an .npy
test_path: null     # null finds the test split from the path
validation_path: null  # null finds the validation split from the path, if there is one
name: null          # null takes the last part of the path
size: null          # side in pixels; null is 32 for files, an array's own, or 224 if pretrained
holdout: 0.2        # the share of each class to test on, if there is no test split
split_seed: 0
layout: auto        # or classes: every folder directly in the path is a class
image_dir: null     # where a table's paths start; null looks near the table
label_column: null  # a table's heading, or column number, for the classes
bit_depth: null     # the bits in use in 16-bit files; null takes the fewest that hold the set
ood: []

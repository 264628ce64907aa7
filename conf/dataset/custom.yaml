path: ???       # class folders, a folder with train/ and test/, or an .npz
name: null      # null takes the last part of the path
size: null      # side in pixels; null is 32 for folders and leaves arrays as they are
holdout: 0.2    # the share of each class to test on, if there is no test split
split_seed: 0
ood: []

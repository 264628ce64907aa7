# Accuracy, noise robustness and OOD detection are always measured.
name: none

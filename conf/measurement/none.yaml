# Accuracy, calibration, noise robustness and OOD detection are always measured.
name: none

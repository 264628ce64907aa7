"""The networks. All map N×3×H×W images in [-1, 1] to logits."""

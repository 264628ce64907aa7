name: odin
temperature: 1000
eps: 0.0028  # 0.0014 of the [-1, 1] range

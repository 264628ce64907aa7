# langevin for loss=jem, and uniform for any other.
name: auto

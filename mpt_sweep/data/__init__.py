"""Images from any source, decoded once into arrays of bytes."""

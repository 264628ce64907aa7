"""Jobs in, records out."""

"""The built-in methods. Each is an entry here and a file in conf/loss."""

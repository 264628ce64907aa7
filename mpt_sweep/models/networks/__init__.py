"""The built-in networks. Each is an entry here and a file in conf/model."""

"""The built-in sources of prior images. Each is an entry here and a file in conf/prior."""

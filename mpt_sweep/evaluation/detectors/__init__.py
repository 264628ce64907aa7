"""The built-in detectors. Each is an entry here and a file in conf/detector."""

"""What a sweep asks for, as frozen and validated values."""

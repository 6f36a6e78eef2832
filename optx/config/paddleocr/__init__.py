"""What PaddleOCR's own builder makes of a config: its optimizers, schedules and moving average.

Each function has the name that a file gives it, and its arguments are its section's keys. An *idle*
key is one that PaddleOCR's published files hold and its builder passes over.
"""

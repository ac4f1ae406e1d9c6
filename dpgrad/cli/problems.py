class Problem(Exception):
    """Something that the user can put right. It is shown as one line, without a traceback."""

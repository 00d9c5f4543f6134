"""The state of Ray's libraries, read from their own logs.

Those are always written, and end with the truth. A dashboard is gone before it can tell how a script ended.
"""

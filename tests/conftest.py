import os

# No test, and no process that one starts, reads or fills the user's cache.
os.environ["NNKILN_CACHE"] = ""

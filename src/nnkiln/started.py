"""When this process first imported nnkiln. Source that has changed since may not be what runs."""

import time

IMPORTED_AT = time.time()

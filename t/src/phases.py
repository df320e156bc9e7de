"""Two phases in turn. A stack with `shrink` above hashing, or `digest` above zlib, has never existed."""

import hashlib
import os
import time
import zlib
from pathlib import Path

DATA = os.urandom(1 << 14)


def shrink():
    zlib.compress(DATA)


def digest():
    hashlib.pbkdf2_hmac("sha256", b"a", b"b", 1000)


Path("ready.0").touch()
end = time.monotonic() + 60
while time.monotonic() < end:
    shrink()
    digest()

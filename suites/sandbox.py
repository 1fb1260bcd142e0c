"""A network with nothing but loopback, for servers that listen on fixed ports."""

import contextlib
import ctypes
import os
import subprocess

NEW_NETWORK = 0x40000000


@contextlib.contextmanager
def own_network(*addresses):
    """This thread is in it meanwhile, and so is whatever it starts."""
    libc, outside = ctypes.CDLL(None), os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    assert libc.unshare(NEW_NETWORK) == 0
    try:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        for address in addresses:
            subprocess.run(["ip", "address", "add", address, "dev", "lo"], check=True)
        yield
    finally:
        assert libc.setns(outside, NEW_NETWORK) == 0
        os.close(outside)

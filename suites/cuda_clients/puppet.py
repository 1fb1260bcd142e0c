"""A job that makes whatever CUDA calls a test asks for.

It listens on the socket that it is given, and forks a process for each connection. That process takes
calls to `Hands` as lines of JSON. `remote.py` is the tests' end.
"""

import ctypes
import json
import os
import random
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from driver import MIB, OUT_OF_MEMORY, SUCCESS, Driver

# What the stand-in's pools reserve at a time.
CHUNK = 32 * MIB


class Hands(Driver):
    lookup = "dlsym"

    def look_up_by(self, lookup):
        self.lookup = lookup

    def call(self, name, *arguments):
        if self.lookup == "dlsym":
            return super().call(name, *arguments)
        address, base, flags = ctypes.c_uint64(), name.split("_")[0].encode(), 2 * name.endswith("_ptsz")
        assert super().call(self.lookup, base, ctypes.byref(address), 12000, flags, None) == SUCCESS
        wide = (ctypes.c_uint64(it) if isinstance(it, int) else it for it in arguments)
        return ctypes.CFUNCTYPE(ctypes.c_int)(address.value)(*wide)

    def variable(self, name):
        return os.environ[name]

    def evaluate(self, expression):
        return eval(expression, {"cuda": self, "ctypes": ctypes, "Driver": Driver})

    def in_forked_child(self, method, *arguments):
        """Gives the child's wait status."""
        if (child := os.fork()) == 0:
            getattr(self, method)(*arguments)
            os._exit(0)
        return os.waitpid(child, 0)[1]

    def alloc_in_threads(self, context, count, size):
        barrier = threading.Barrier(count)

        def alloc(_):
            self.set_current(context)
            barrier.wait()
            return self.alloc(size)

        with ThreadPoolExecutor(count) as threads:
            return list(threads.map(alloc, range(count)))

    def take(self, chance, size):
        """Allocates in one of three ways. Gives the code, and a function that frees it."""
        kind = chance.choice(["plain", "block", "pool"][: 2 if size % CHUNK else 3])
        if kind == "pool":
            code, address = self.alloc_async(size)
            return code, lambda: self.free_async(address) or self.synchronize()
        make, free = (self.alloc, self.free) if kind == "plain" else (self.mem_create, self.mem_release)
        code, handle = make(size)
        return code, lambda: free(handle)

    def behave(self, seed, most, seconds):
        """Allocates and frees at random, often right up to `most`. Gives the first failure, if any."""
        chance, held, deadline = random.Random(seed), [], time.monotonic() + seconds
        while True:
            room = most - sum(size for size, _ in held)
            if held and (room < CHUNK or chance.random() < 0.5):
                if code := held.pop(chance.randrange(len(held)))[1]():
                    return f"a free gave error {code}"
                continue
            size = chance.choice([room, chance.randint(1, room // CHUNK) * CHUNK])
            code, free = self.take(chance, size)
            if code:
                return f"{size} bytes gave error {code} with {room} left of its part"
            held.append((size, free))
            if time.monotonic() > deadline:
                return None
            time.sleep(chance.random() / 500)

    def grab(self, seed, most):
        """Takes all that it can, and now and then frees some. It returns only after an error other than a refusal."""
        chance, held = random.Random(seed), []
        while True:
            code, free = self.take(chance, max(1, most // CHUNK >> chance.randrange(8)) * CHUNK)
            if code == SUCCESS:
                held.append(free)
            elif code != OUT_OF_MEMORY:
                return f"an allocation gave error {code}"
            if held and chance.random() < 0.2 and (code := held.pop(chance.randrange(len(held)))()):
                return f"a free gave error {code}"

    def spin(self, size):
        """Spends nearly all its time inside the guard and the driver."""
        while True:
            self.free(self.alloc(size)[1])


def serve(path):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"{path}.draft")
    listener.listen()
    os.rename(f"{path}.draft", path)
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            break
        connection.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    hands, lines = Hands(), connection.makefile("rw")
    connection.sendall(b"%d\n" % os.getpid())
    for line in lines:
        method, *arguments = json.loads(line)
        connection.sendall(json.dumps(getattr(hands, method)(*arguments)).encode() + b"\n")


if __name__ == "__main__":
    serve(sys.argv[1])

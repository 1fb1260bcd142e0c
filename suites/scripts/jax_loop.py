"""An ordinary JAX loop that knows nothing of gpuyard. Its input takes a multiple of its step's own time."""

import argparse
import time

import jax
import numpy

parser = argparse.ArgumentParser()
parser.add_argument("--load", type=float, default=0, help="a batch takes this many steps' time")
parser.add_argument("--busy", action="store_true", help="the input computes, and doesn't sleep")
parser.add_argument("--log-every", type=int, default=1000, help="read the loss this often")
parser.add_argument("--evaluate", type=float, default=0, help="a validation batch takes this many steps' time")
parser.add_argument("--save", type=float, default=0, help="once, pause for this many steps' time")
options = parser.parse_args()


def loss_of(weights, batch):
    return ((jax.numpy.tanh(batch @ weights) @ weights - batch) ** 2).mean()


def learn(weights, batch):
    loss, slope = jax.value_and_grad(loss_of)(weights, batch)
    return weights - 0.01 * slope, loss


inputs = numpy.ones((512, 512), "float32")
weights = jax.numpy.eye(512)
# It gives back no weights, so these calls are no steps.
rehearsal, times = jax.jit(lambda *both: learn(*both)[0].sum()), []
for _ in range(9):
    start = time.monotonic()
    rehearsal(weights, inputs).block_until_ready()
    times.append(time.monotonic() - start)
step_time = sorted(times)[4]


def batches(count, load):
    for _ in range(count):
        end = time.monotonic() + load * step_time
        time.sleep(0 if options.busy else load * step_time)
        while time.monotonic() < end:
            pass
        yield inputs


step, evaluate = jax.jit(learn), jax.jit(loss_of)
for number, batch in enumerate(batches(60, options.load), 1):
    weights, loss = step(weights, batch)
    if number % options.log_every == 0:
        float(loss)
    if number == 30:
        time.sleep(options.save * step_time)
float(loss)
for batch in batches(30 if options.evaluate else 0, options.evaluate):
    float(evaluate(weights, batch))

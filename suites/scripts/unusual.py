"""Things that a hook could break. It takes 8 steps, and then spends a second on something else."""

import copy
import datetime
import pickle
import time

import torch
import torch.distributed as dist

torch.nn.LazyLinear(3).cpu()
for function in (torch.Tensor.item, torch.Tensor.tolist, dist.all_reduce, torch.autograd.backward):
    assert pickle.loads(pickle.dumps(function)) is function


class Overriding(dist.Work):
    def wait(self, *arguments):
        return super().wait(*arguments)


for kind in (Overriding, type("Inheriting", (dist.Work,), {})):
    try:
        kind().wait(datetime.timedelta(milliseconds=1))
    except RuntimeError as error:
        assert not isinstance(error, RecursionError)

dist.init_process_group("gloo")
model, one = torch.nn.Linear(2, 2), torch.ones(2)
optimizer = copy.deepcopy(torch.optim.SGD(model.parameters()))
with torch._dynamo.config.patch(compiled_autograd=True):
    torch.compile(lambda: model(one).sum().backward(), backend="eager")()


class Tagged(torch.optim.SGD):
    def step(self, closure):
        assert closure.tag == "kept"
        return closure()


def closure():
    model(one).sum().backward()


closure.tag = "kept"
Tagged(model.parameters()).step(closure)

many = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(50)))
for parameter in many.parameters():
    parameter.register_post_accumulate_grad_hook(lambda _, own=torch.optim.SGD([parameter]): own.step())  # noqa: B008
for number in torch.utils.data.DataLoader(range(99)):
    if number == 7:
        break
    many(one).sum().backward()
time.sleep(1)
dist.barrier()
dist.destroy_process_group()

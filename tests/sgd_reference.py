"""Several steps against plain SGD on the reference, so that a wrong gradient in any attempt shows in later steps."""

import copy

import exact
import torch

SIMILAR_RECORDS = exact.records([20, 21, 19, 22, 20, 18, 21, 20] * 3)
SETTINGS = {
    "batch__samples_per_step": 6,
    "batch__tokens_per_device": 70,
    "train__max_steps": 8,
    "optim__schedule": "constant",
    "optim__warmup": 0,
}


class SgdTrainer(exact.Trainer):
    def build_optimizer(self):
        return torch.optim.SGD([p for p in self.model.parameters() if p.requires_grad], 0.1, fused=True)


def build_sgd_trainer(directory, model, data, **settings):
    return exact.ready(directory, model, data, SgdTrainer, **SETTINGS | settings)


def assert_steps_match(trainer, model, data, step_count):
    model = copy.deepcopy(model)
    for step in range(1, step_count + 1):
        loss, grads = exact.reference(model, [data[n] for n in trainer.order.indices(step)])
        exact.assert_matches((trainer.train_step(), exact.gradients(trainer.model)), (loss, grads), 1e-4)
        for name, parameter in model.named_parameters():
            parameter.data -= 0.1 * grads.get(name, 0)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), atol=1e-5, rtol=0)


class Doubled(torch.autograd.Function):
    """Right forward, and wrong backward."""

    @staticmethod
    def forward(context, tensor):
        return tensor.clone()

    @staticmethod
    def backward(context, grad):
        return 2 * grad


def double_gradients(graph, inputs):
    """A faulty compiler back end."""
    return lambda *tensors: [Doubled.apply(out) if torch.is_tensor(out) else out for out in graph(*tensors)]

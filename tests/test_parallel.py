"""Layout never changes the mathematics, over ranks. Each launch runs many cases, since starting is the slow part."""

import exact
import pytest
import torch
from exact import assert_matches, build, records, reference, step
from ranks import on_ranks

from trainer import Collator, SequenceParallel, Trainer, UserError

EIGHT = [{"input_ids": list(range(10, 18)), "labels": list(range(10, 18))}]
TAIL = [{"input_ids": list(range(10, 26)), "labels": [-100] * 15 + [25]}]
ODD_HEADS = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}


def check(folder, cases):
    for name, model, data, settings in cases:
        model, kind = build(**model), settings.pop("kind", Trainer)
        if settings.pop("trains_only_head", False):
            model.model.requires_grad_(False)
        expected = reference(model, data, exact.cross_entropy if kind is Trainer else exact.smoothed)
        try:
            assert_matches(step(folder, model, data, kind, **settings), expected)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from error
    return len(cases)


def cases(**layout):
    some, small = records(), {"batch__tokens_per_device": 24}
    listed = [
        ("packed", {}, some, {}),
        ("accumulated", {"tie_word_embeddings": True}, some, small),
        ("pad_to_max", {}, some, {"batch__mode": "pad_to_max", "batch__max_length": 43}),
        ("pad_to_longest", {"lora": True}, some, {"batch__mode": "pad_to_longest", **small}),
        ("lora recomputed", {"lora": True}, some, {"model__activation_checkpointing": True}),
        ("own loss", {}, some, {"kind": exact.Smoothed, **small}),
        ("9 and 3 heads", ODD_HEADS, some, {"model__activation_checkpointing": True}),
        ("only the head", {}, some, {"trains_only_head": True, **small}),
        ("eight tokens", {}, EIGHT, {}),
        ("two tokens", {}, records([2]), {}),
        ("a shard without targets", {}, TAIL, {}),
        ("shared prefixes", {}, exact.tree(1), {}),
        ("shared prefixes, gathered", {"kind": "mistral", "num_key_value_heads": 1}, exact.tree(2), small),
        ("caps", {"kind": "gemma2"}, some, {}),
        ("sinks", {"kind": "gpt_oss"}, some, {}),
    ]
    return [(name, model, data, settings | layout) for name, model, data, settings in listed]


@pytest.mark.parametrize(
    ("ranks", "sequence", "sharding"),
    [(2, 1, "ddp"), (2, 2, "ddp"), (4, 2, "ddp"), (3, 3, "ddp"), (2, 1, "fsdp"), (4, 2, "fsdp")],
)
def test_gradients_match_each_sample_alone(tmp_path, ranks, sequence, sharding):
    listed = cases(parallel__sequence=sequence, parallel__sharding=sharding)
    if ranks == 4:  # the slowest launches divide the cases between them
        listed = listed[sharding == "ddp" :: 2]
    assert on_ranks(ranks, check, tmp_path, listed) == [len(listed)] * ranks


def test_more_ranks_than_heads(tmp_path):
    model = {"num_attention_heads": 2, "num_key_value_heads": 2}
    listed = [("two heads", model, data, {"parallel__sequence": 4}) for data in (records(), EIGHT, exact.tree(3))]
    sinks = {"kind": "gpt_oss"}, records(), {"parallel__sequence": 4, "model__activation_checkpointing": True}
    assert on_ranks(4, check, tmp_path, [*listed, ("sinks in two teams", *sinks)]) == [4] * 4


def test_the_plain_path_on_data_ranks(tmp_path):
    listed = [
        (kind, {"kind": kind}, records(), {"parallel__sharding": "fsdp"}) for kind in ("bloom", "falcon", "jamba")
    ]
    assert on_ranks(2, check, tmp_path, listed) == [3] * 2


def trajectory(folder, layouts):
    runs = []
    for layout in layouts:
        data = records([9, 14, 30, 5, 21, 8, 11, 17])
        settings = {"batch__samples_per_step": 5, "data__eval_fraction": 0.25, "train__epochs": 2, **layout}
        trainer = exact.ready(folder, build(), data, optim__lr=1e-2, optim__max_grad_norm=0.5, **settings)
        steps = [trainer.train_step() for _ in range(trainer.order.steps)]
        values = [line[name] for line in steps for name in ("loss", "lr", "tokens", "grad_norm")]
        runs.append([*values, trainer.evaluate()["eval_loss"]])
    return runs


def test_five_samples_then_one_give_the_same_run_on_any_ranks(tmp_path):
    (alone,) = trajectory(tmp_path, [{}])
    assert len(alone) == 4 * 4 + 1
    for runs in on_ranks(2, trajectory, tmp_path, [{}, {"parallel__sequence": 2}, {"parallel__sharding": "fsdp"}]):
        assert runs == [pytest.approx(alone, rel=1e-4)] * 3


class Tempered(Trainer):
    def build_optimizer(self):
        self.temperature = torch.nn.Parameter(torch.tensor(1.5))
        return torch.optim.SGD([*self.model.parameters(), self.temperature], 0.0, foreach=False)

    def token_loss(self, logits, targets):
        return super().token_loss(logits / self.temperature, targets)


def tempered(folder):
    temperature = torch.tensor(1.5, requires_grad=True)
    loss, wanted = reference(build(), records(), lambda logits, ids: exact.cross_entropy(logits / temperature, ids))
    for layout in ({"parallel__sequence": 2}, {"parallel__sharding": "fsdp"}):
        trainer = exact.ready(folder, build(), records(), Tempered, train__epochs=2, **layout)
        trainer.train_step()
        found = trainer.train_step(), exact.gradients(trainer.model) | {"own": trainer.temperature.grad}
        assert_matches(found, (loss, wanted | {"own": temperature.grad}))
    return True


def test_a_parameter_that_only_the_optimizer_knows(tmp_path):
    assert all(on_ranks(2, tempered, tmp_path))


def own_loop():
    model, data = build(), records()
    parallel = SequenceParallel(model, 2)
    for _ in range(2):
        model.zero_grad()
        loss = parallel.backward(Collator("pad_to_longest")(data))
        parallel.reduce_gradients()
    assert_matches(({"loss": loss.item()}, exact.gradients(model)), reference(build(), data))
    with pytest.raises(UserError, match="cannot be sharded by sequence: its layers carry information"):
        SequenceParallel(build("jamba"), 2)
    return len(parallel.shard(Collator()(EIGHT)).targets)


def test_the_wrapper_in_a_users_own_loop():
    assert on_ranks(2, own_loop) == [4, 3]


def test_too_few_processes(tmp_path):
    with pytest.raises(UserError, match="accelerate launch --multi_gpu --num_processes 2"):
        Trainer(exact.recipe(tmp_path, records(), parallel__sequence=2), build()).train()


def kept_bytes(size, key_heads):
    """What a forward pass keeps for the backward pass, without the weights."""
    model = build(num_key_value_heads=key_heads, hidden_size=64, intermediate_size=192)
    parallel, results = SequenceParallel(model, size), []
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    for length in (1024, 4096):
        storages = {}

        def keep(tensor, storages=storages):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        shard = parallel.shard(Collator()(records([length])))
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
            parallel.passes.network.hidden(shard)
        results.append(sum(storage.nbytes() for address, storage in storages.items() if address not in weights))
    return results


@pytest.mark.parametrize(("size", "key_heads"), [(2, 2), (4, 2), (4, 1)])
def test_activation_memory_divides_by_the_ranks_and_is_linear(size, key_heads):
    alone = kept_bytes(1, key_heads)
    for short, long in on_ranks(size, kept_bytes, size, key_heads):
        assert long <= 1.15 * alone[1] / size
        assert long == pytest.approx(4 * short, rel=0.02)

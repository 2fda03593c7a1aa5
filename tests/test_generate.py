"""Generation, against transformers' own `generate` on each prompt alone."""

from dataclasses import replace

import exact
import numpy as np
import pretend
import pytest
import tiny
import torch
from ranks import on_ranks

from trainer.generate import cache, choose, decoder, local
from trainer.generate.local import LocalSampler
from trainer.generate.sampler import Request

STOPS = list(range(0, tiny.VOCABULARY, 9))
DELTA = dict(linear_num_key_heads=2, linear_num_value_heads=2, linear_key_head_dim=8, linear_value_head_dim=8)
FAMILIES = {
    **{kind: {} for kind in ("llama", "mistral", "gemma2", "gpt2", "opt", "gpt_oss", "bloom", "lfm2", "openai-gpt")},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, **DELTA},
    "mamba": {},
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 2, "state_size": 8, "chunk_size": 16},
}


def prompts(prefix, lengths=(3, 9, 1, 6, 6), seed=0):
    random = np.random.default_rng(seed)
    start = random.integers(0, tiny.VOCABULARY, prefix)
    made = [np.concatenate([start, random.integers(0, tiny.VOCABULARY, length)]) for length in lengths]
    return [*made, made[1], made[1][:-2]]


def sampler_of(folder, model, **settings):
    return LocalSampler(exact.ready(folder, model, exact.records(), **settings).engine, STOPS)


def own_answer(model, prompt, most):
    ids = torch.tensor(prompt)[None]
    options = {"do_sample": False, "max_new_tokens": most, "eos_token_id": STOPS, "pad_token_id": 0}
    return (
        model.eval().generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()
    )


def tokens(answers):
    return [answer.tokens.tolist() for answer in answers]


def tokens_read(sampler, requests):
    sampler(requests[:1])
    sizes = []
    embeddings = sampler.network.stock.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel())):
        answers = sampler(requests)
    return answers, sum(sizes)


@pytest.mark.parametrize("kind", FAMILIES)
def test_greedy_answers_are_transformers_own(tmp_path, capsys, kind):
    model = exact.build(kind, initializer_range=0.3, **FAMILIES[kind])
    if kind == "gemma2":
        model.set_attn_implementation("eager")  # SDPA leaves the cap out
    sampler = sampler_of(tmp_path, model)
    for prefix in (0, 100):
        asked = prompts(prefix)
        answers = sampler([Request(prompt, 8) for prompt in asked])
        assert tokens(answers) == [own_answer(model, prompt, 8) for prompt in asked]
        assert [answer.stopped for answer in answers] == [answer.tokens[-1] in STOPS for answer in answers]
    assert sampler.network.model.training
    assert "goes on" not in capsys.readouterr().err


@pytest.mark.parametrize(("kind", "kernel"), [("llama", "none"), ("gpt_oss", "flash"), ("qwen3_5_text", "flash")])
def test_replayed_steps_with_refilled_slots_equal_transformers(tmp_path, monkeypatch, capsys, kind, kernel):
    pretend.use_graphs(monkeypatch)
    pretend.use_kernels(monkeypatch, kernel)
    monkeypatch.setitem(local.ENOUGH_ROWS, "cpu", 4)
    monkeypatch.setattr(decoder, "MIN_GRAPH_ROWS", 1)
    model = exact.build(kind, initializer_range=0.3, **FAMILIES[kind])
    requests = [Request(prompt, 14 - index) for index, prompt in enumerate(prompts(20))]
    answers = sampler_of(tmp_path, model)(requests)
    assert tokens(answers) == [own_answer(model, request.prompt, request.max_tokens) for request in requests]
    assert pretend.Graph.replays > 2 * pretend.Graph.captures > 0
    assert "goes on" not in capsys.readouterr().err


def test_retained_graphs_sample_like_eager_steps_from_the_updated_weights(tmp_path, monkeypatch):
    expected_sampler = sampler_of(tmp_path, exact.build(lora=True))
    pretend.use_graphs(monkeypatch)
    sampler = sampler_of(tmp_path, exact.build(lora=True))
    sampler.engine.on_policy = True
    for _ in range(2):
        assert tokens(sampler(mixed_requests())) == tokens(expected_sampler(mixed_requests()))
        for parameter in (*sampler.network.model.parameters(), *expected_sampler.network.model.parameters()):
            parameter.data *= 1.3
    assert pretend.Graph.captures == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((pretend.Graph, "replay", pretend.replay_without_embedding), "without graphs"),
        ((cache.SlotCache, "move", lambda *_: None), "with transformers' cache"),
    ],
)
def test_a_faulty_decoding_path_is_replaced_by_the_one_beneath(tmp_path, monkeypatch, capsys, fault, message):
    pretend.use_graphs(monkeypatch)
    monkeypatch.setattr(*fault)
    model = exact.build(initializer_range=0.3)
    answers = sampler_of(tmp_path, model)([Request(prompt, 12) for prompt in prompts(20)])
    assert tokens(answers) == [own_answer(model, prompt, 12) for prompt in prompts(20)]
    assert capsys.readouterr().err.count(message) == 1


@pytest.mark.parametrize(
    ("kind", "kernel", "changes"),
    [
        ("mistral", "memory-efficient", {"sliding_window": 50}),
        ("phimoe", "none", {"sliding_window": 50}),
    ],
)
def test_prompts_longer_than_any_training_sample_keep_their_window(tmp_path, monkeypatch, kind, kernel, changes):
    pretend.use_kernels(monkeypatch, kernel)
    model = exact.build(kind, initializer_range=0.3, **changes)
    asked = prompts(0, [90, 20])
    answers = sampler_of(tmp_path, model)([Request(prompt, 6) for prompt in asked])
    assert tokens(answers) == [own_answer(model, prompt, 6) for prompt in asked]


def test_prefill_allocates_nothing_quadratic_in_the_prompt_length(tmp_path):
    sampler = sampler_of(tmp_path, exact.build(max_position_embeddings=4096))
    requests = [Request(prompt, 2) for prompt in prompts(0, [3000, 2000])[:2]]
    with torch.profiler.profile(profile_memory=True) as profile:
        sampler(requests)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 3000 * 3000 / 4


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_nothing_is_read_twice_or_after_its_end(tmp_path, kind):
    sampler = sampler_of(tmp_path, exact.build(kind, **FAMILIES[kind]))
    asked = prompts(100, [4, 4, 4])[:3]
    requests = [Request(prompt, 20, 1.0, (n, copy)) for n, prompt in enumerate(asked) for copy in range(4)]
    answers, read = tokens_read(sampler, requests)
    assert len({len(answer.tokens) for answer in answers}) > 3
    assert read == 100 + 3 * 4 + sum(len(answer.tokens) - 1 for answer in answers)


def test_each_of_several_long_prefixes_is_read_once(tmp_path):
    model = exact.build()
    asked = [*prompts(90, [4] * 3, seed=1)[:3], *prompts(120, [4] * 3, seed=2)[:3]]
    answers, read = tokens_read(sampler_of(tmp_path, model), [Request(prompt, 1) for prompt in asked])
    assert tokens(answers) == [own_answer(model, prompt, 1) for prompt in asked]
    assert read == 90 + 120 + 6 * 4


def mixed_requests():
    asked = [*prompts(20), *prompts(0, seed=1)]
    return [Request(prompt, 3 + n, 0.7 * (n % 3), (5, n)) for n, prompt in enumerate(asked)]


def test_an_answer_depends_only_on_its_request(tmp_path, monkeypatch):
    sampler = sampler_of(tmp_path, exact.build(lora=True))
    requests = mixed_requests()
    alone = [sampler([request])[0] for request in requests]
    assert tokens(sampler(requests[::-1])) == tokens(alone)[::-1]
    monkeypatch.setitem(local.ENOUGH_ROWS, "cpu", 3)
    batched = sampler(requests)
    assert tokens(batched) == tokens(alone)
    assert [answer.entropy for answer in batched] == pytest.approx([answer.entropy for answer in alone], abs=1e-4)
    assert tokens(sampler([replace(request, seed=(6,)) for request in requests])) != tokens(alone)


def test_draws_follow_the_softmax():
    torch.manual_seed(0)
    logits = torch.randn(600) * 2
    logits[7] = -torch.inf
    count = 20_000
    noise = np.stack([choose.draw_noise(choose.generator((n,)), 1.3, 600) for n in range(count)])
    drawn, entropies = choose.choose_tokens(logits.expand(count, -1), noise)
    wanted = torch.distributions.Categorical(logits=logits / 1.3)
    expected = wanted.probs * count
    found = drawn.long().bincount(minlength=600)
    assert found[7] == 0
    assert ((found - expected).abs() <= 4 * expected.sqrt() + 2).all()
    assert entropies[0].item() == pytest.approx(wanted.entropy().item(), abs=1e-4)


def test_answers_end_with_the_context(tmp_path):
    model = exact.build("gpt2", max_position_embeddings=64)
    sampler = LocalSampler(exact.ready(tmp_path, model, exact.records()).engine, [])
    answers = sampler([Request(np.arange(length), 10) for length in (60, 64, 50)])
    assert [len(answer.tokens) for answer in answers] == [4, 0, 10]


def _on_a_rank(folder):
    found = []
    layouts = [{}, {"parallel__sequence": 2}, {"parallel__sharding": "fsdp"}, {"parallel__sharding": "fsdp"}]
    for number, layout in enumerate(layouts):
        trainer = exact.ready(folder, exact.build(lora=True), exact.records(), **layout)
        if number == 3:  # no room to keep the layers gathered
            local.MEMORY_SHARE = 1e-6
        sampler = LocalSampler(trainer.engine, STOPS)
        answers = tokens(sampler(mixed_requests())) + tokens(sampler(mixed_requests()[:1]))
        found.append((answers, trainer.train_step(), exact.gradients(trainer.model)))
    return found


def test_two_ranks_give_one_ranks_answers_and_train_on(tmp_path):
    model = exact.build(lora=True)
    expected = tokens(sampler_of(tmp_path, model)(mixed_requests()))
    reference = exact.reference(model, exact.records())
    for layouts in on_ranks(2, _on_a_rank, tmp_path):
        for answers, metrics, gradients in layouts:
            assert answers == [*expected, expected[0]]
            exact.assert_matches((metrics, gradients), reference)

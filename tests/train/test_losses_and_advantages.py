"""Training's numbers against ones worked out apart from it, and the faults that other trainers have had."""

import asyncio
import math
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from knowdo.core.conversation import single_turn
from knowdo.core.model import Answers, GenerateConfig, Request
from knowdo.data.items.chats import ChatExample
from knowdo.models.local.model import ChoiceCompletion, TextCompletion
from knowdo.train import ppo
from knowdo.train.engine.packing import Pack, make_packs
from knowdo.train.grpo import group_advantages
from knowdo.train.objective import Experience, token_losses, update_policy
from knowdo.train.rollouts import batch_of, flatten
from knowdo.train.sft import SftExample
from knowdo.train.sft_data import chat_examples

from tests.conftest import SMALL_MODEL
from toys import END, SHAPES, STOP, TEAMS, TEMPLATE, learner_and_trainer, network, toy

SMALL = {"arms": 3, "horizon": 4}


def separately(plain, prefix, tokens, temperature=1.0):
    logits = plain(torch.tensor([prefix + tokens])).logits[0, len(prefix) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), tokens]


def expected(plain, completion, temperature=1.0):
    if isinstance(completion, TextCompletion):
        return separately(plain, completion.prefix, completion.tokens, temperature)
    scores = torch.stack(
        [separately(plain, completion.prefix, branch).sum() for branch in completion.branches]
    )
    return (scores / temperature).log_softmax(0)[completion.chosen][None]


def drawn(learner, *requests):
    async def run():
        model, logs = learner.policy(), [[] for _ in requests]
        try:
            said = [await model.generate(r, log=log) for r, log in zip(requests, logs, strict=True)]
        finally:
            await model.close()
        return said, logs

    return asyncio.run(run())


@pytest.fixture
def samples(monkeypatch):
    """The groups that PPO hands to its updates."""
    seen = []

    def watch(learner, groups, *rest):
        seen.extend(groups)
        return update_policy(learner, groups, *rest)

    monkeypatch.setattr(ppo, "update_policy", watch)
    return seen


def episodes_of(trainer):
    return trainer.worker.map(range(trainer.settings.episodes), trainer.rollout)


@pytest.mark.slow
def test_a_packed_episode_of_a_real_model_has_the_log_probabilities_of_separate_prompts():
    learner, trainer = learner_and_trainer(
        "ppo", f"hf:{SMALL_MODEL}", "bandit", episodes=2, kl_coef=0, arms=3, horizon=3
    )
    (episode,) = trainer.worker.map([0], trainer.rollout)
    items = [turn.completions for turn in episode]
    (pack,) = make_packs(items, 2048, 2048)
    assert len(pack.tokens) < 0.5 * sum(len(completions[0].prefix) for completions in items)
    with torch.no_grad():
        for (completion,), scored in zip(items, learner.score(items, 1.0), strict=True):
            logits = learner.network(torch.tensor([completion.prefix]), logits_to_keep=1).logits[0, -1]
            alone = logits[[token for (token,) in completion.branches]].log_softmax(0)[completion.chosen]
            assert float(scored.logprobs) == pytest.approx(float(alone), abs=1e-4)
            assert float(scored.logprobs) == pytest.approx(completion.logprobs[0], abs=1e-4)


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize("limit", [1, 4096])
def test_any_packing_gives_the_gradient_of_separate_prompts(kind, limit, monkeypatch):
    name = toy(kind=kind)
    learner, _ = learner_and_trainer("ppo", name, "bandit", pack_tokens=limit, embeddings="true", kl_coef=0)
    rng, history, batch = random.Random(0), (), []

    def some(count):
        return tuple(rng.randrange(2, 40) for _ in range(count))

    for _ in range(9):  # the histories outgrow a sliding window, and the pack a block of attention
        history += some(12)
        branches = ((6, 7), (6, 8, 9), (10,))
        batch.append(
            Experience(
                (TextCompletion(history + some(8), some(5)), ChoiceCompletion(history, branches, 1, (0.0,))),
                0.0,
            )
        )
    plain = network(name)
    loss = sum(
        expected(plain, completion, 0.7).sum() for sample in batch for completion in sample.completions
    )
    loss.backward()
    monkeypatch.setattr(learner, "_optimiser_step", lambda loss: {})
    found = learner.update(batch, lambda sample, scored: {"loss": scored.logprobs.sum()}, 0.7)
    assert found["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for ours, theirs in zip(learner.network.parameters(), plain.parameters(), strict=True):
        assert (ours.grad - theirs.grad).abs().max() <= 1e-4 * max(1, theirs.grad.abs().max())


@pytest.mark.slow
@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=6).map(tuple), min_size=1, max_size=8))
def test_a_pack_holds_each_start_once_and_a_token_sees_exactly_its_own_past(lines):
    completions = [TextCompletion(line[:1], line[1:]) for line in lines]
    pack = Pack([completions])
    assert len(pack.tokens) == len({line[:end] for line in lines for end in range(1, len(line))})
    sees = pack.attention_mask()
    for completion, line in zip(completions, lines, strict=True):
        for at, node in enumerate(pack.nodes(completion, completion.tokens)):
            assert tuple(np.array(pack.tokens)[sees[node]]) == line[: at + 1]
            assert pack.positions[node] == at


def test_the_clipped_loss_by_hand():
    new, old, start = np.log([0.6, 0.1, 0.33]), np.log([0.3, 0.2, 0.3]), np.log([0.3, 0.1, 0.66])
    sample = Experience((TextCompletion((1,), (2, 3, 4), tuple(old)),), 2.0, ref_logprobs=tuple(start))
    kl = np.array([0.5 + math.log(2) - 1, 0, 2 - math.log(2) - 1])
    # The ratios are 2, 0.5 and 1.1. A gain is capped, and a loss is not.
    for advantage, policy in ((2.0, [-2.4, -1.0, -2.2]), (-2.0, [4.0, 1.6, 2.2])):
        losses, figures = token_losses(torch.tensor(new), replace(sample, advantage=advantage), 0.2, 0.05)
        assert losses.tolist() == pytest.approx(policy + 0.05 * kl)
        assert figures["clip_fraction"].tolist() == [1, 1, 0]


def test_an_update_weighs_every_token_alike_and_adds_the_value_loss():
    name = toy()
    learner, trainer = learner_and_trainer("ppo", name, "tictactoe")
    plain, completions = network(name), [TextCompletion((3, 7), (8,)), TextCompletion((3, 9), (10, 11, 12))]
    with torch.no_grad():
        completions = [
            replace(d, logprobs=tuple((expected(plain, d) - math.log(1.1)).tolist())) for d in completions
        ]
    batch = [Experience((completions[0],), 1.0, 1.0), Experience((completions[1],), -2.0, -3.0)]
    found = update_policy(learner, [batch], trainer.settings, np.random.default_rng(0), 0.5)
    assert found["value_loss"] == pytest.approx((1 + 9) / 2)
    assert found["kl"] == pytest.approx(0, abs=1e-6)
    assert found["loss"] == pytest.approx(-1.1 * (1 - 2 * 3) / 4 + 0.5 * 5, abs=1e-5)


def test_the_cloning_loss_is_cross_entropy_on_the_reply_alone():
    name = toy()
    learner, trainer = learner_and_trainer("sft", name, "bandit")
    soft = SftExample(single_turn(None, "refund"), "ACTION: red", {"red": 0.75, "light blue": 0.25})
    free = SftExample(single_turn("x", "outage"), "A tea")
    words, plain = learner.chat.encode, network(name)

    def cost(prompt, reply):
        return -separately(plain, words(prompt), words(reply)).sum().item()

    asked = "<user>refund<end><assistant>"
    total = 0.75 * cost(asked + "ACTION:", " red") + 0.25 * cost(asked + "ACTION:", " light blue")
    total += cost(asked, "ACTION:") + cost(asked + "ACTION: red", "<end>")
    total += cost("<system>x<end><user>outage<end><assistant>", "A tea<end>")
    found = replace(trainer, examples=lambda step: [soft, free]).train_step(0, {})
    assert found["loss"] == pytest.approx(total / (0.75 + 0.5 + 2 + 1 + 3), rel=1e-5)


def test_soft_labels_are_learned_where_one_option_starts_another():
    learner, trainer = learner_and_trainer(
        "sft", toy(), "bandit", learning_rate=0.01, warmup_steps=0, embeddings=True
    )
    labels = {"5": 0.4, "1": 0.3, "12": 0.3}
    example = SftExample(single_turn(None, "x"), "ACTION: 5", labels)
    rows = [replace(trainer, examples=lambda step: [example]).train_step(step, {}) for step in range(100)]
    (reply,), _ = drawn(
        learner, Request(example.messages, config=GenerateConfig(answers=Answers(tuple(labels))))
    )
    assert reply.probabilities == pytest.approx(labels, abs=0.03)
    assert 0 <= rows[-1]["loss"] - rows[-1]["least_loss"] < 0.02


@pytest.mark.parametrize("optimiser", ["adamw", "adafactor"])
def test_a_game_s_value_head_nears_the_returns_that_its_advantages_come_from(samples, optimiser):
    more = {
        "episodes": 6,
        "random_starts": False,
        "kl_coef": 0,
        "discount": 1,
        "gae_lambda": 1,
        "batch_size": 99,
        "warmup_steps": 0,
        "learning_rate": 0.003,
    }
    _, trainer = learner_and_trainer("ppo", toy(), "tictactoe", optimizer=optimiser, lora_rank=1, **more)
    episodes = episodes_of(trainer)
    trainer.train_step(0, {})
    results = np.array([episode[-1].reward for episode in episodes for _ in episode])
    assert [one.value_target for one in flatten(samples)] == pytest.approx(results)
    assert [one.advantage for one in flatten(samples)] == pytest.approx(results / np.mean(results**2) ** 0.5)
    values = np.array(flatten(trainer.values(episodes)))
    assert np.mean((values - results) ** 2) < np.mean(results**2) - 0.01


@given(
    st.lists(st.tuples(st.floats(-5, 5), st.floats(-5, 5)), min_size=1, max_size=8),
    st.floats(0, 1),
    st.floats(0, 1),
)
def test_returns_follow_the_textbook_sums(steps, discount, weight):
    rewards, values = map(list, zip(*steps, strict=True))
    errors = [r + discount * later - v for r, v, later in zip(rewards, values, [*values[1:], 0], strict=True)]
    gae = [sum((discount * weight) ** k * e for k, e in enumerate(errors[t:])) for t in range(len(steps))]
    assert ppo.lambda_returns(rewards, values, discount, weight) == pytest.approx(
        np.add(gae, values), abs=1e-9
    )
    to_go = [sum(discount**k * r for k, r in enumerate(rewards[t:])) for t in range(len(steps))]
    assert ppo.lambda_returns(rewards, [None] * len(steps), discount, weight) == pytest.approx(
        to_go, abs=1e-9
    )


@pytest.mark.parametrize("group", [1, 2])
def test_a_bandit_s_advantages_from_its_rewards(samples, group):
    more = {"episodes": 4, "group_size": group, "exploration_bonus": 1, "discount": 1}
    _, trainer = learner_and_trainer("ppo", toy(), "bandit", **SMALL, **more)
    episodes = episodes_of(trainer)
    paid = np.array([[turn.reward for turn in episode] for episode in episodes])
    played = [[turn.decision.action for turn in episode] for episode in episodes]
    fresh = np.array([[action not in own[:at] for at, action in enumerate(own)] for own in played])
    earlier = np.array([3.0, 5.0])
    everything = np.append(paid, earlier)
    to_go = ((paid - everything.mean()) / everything.std() + fresh)[:, ::-1].cumsum(1)[:, ::-1]
    gains = np.concatenate([part - part.mean(0) for part in np.split(to_go, group)])

    state = {"rewards": [2, 4.0, 2.0]}
    found = trainer.train_step(0, state)
    assert np.array([[one.advantage for one in own] for own in samples]) == pytest.approx(gains / gains.std())
    assert state["rewards"][:2] == pytest.approx([18, everything.mean()])
    assert (found["reward"], found["coverage"]) == pytest.approx((paid.mean(), fresh.sum() / 12))


def test_an_invalid_reply_costs_five_and_earns_no_bonus(samples):
    Path("teams.toml").write_text(TEAMS)
    _, trainer = learner_and_trainer("ppo", toy(), more={"scenario": Path("teams.toml")}, exploration_bonus=1)
    (episode,) = trainer.worker.map([0], trainer.rollout)
    first = episode[0]
    unread = replace(first, decision=replace(first.decision, outcome="invalid", action=None))
    covered = replace(first, decision=replace(first.decision, covers="truncated", chooser="explore"))
    assert [trainer.shaping(turn) for turn in (first, unread, covered)] == [1, -5, -5]


@pytest.mark.parametrize("remedy", ["try-all", "epsilon-greedy:epsilon=0.6", "follow-through:policy=ucb"])
def test_steps_that_a_remedy_overrode_stay_out_of_the_ratio(samples, remedy):
    _, trainer = learner_and_trainer(
        "ppo", toy(), "bandit", {"remedies": [remedy]}, arms=3, horizon=6, episodes=4
    )
    turns = flatten(episodes_of(trainer))
    own = [turn for turn in turns if turn.decision.chooser is None]
    found = trainer.train_step(0, {})
    assert 0 < len(own) < len(turns)
    assert [sample.completions for sample in flatten(samples)] == [turn.completions for turn in own]
    assert all(turn.choice.options[turn.completions[0].chosen] == turn.decision.action for turn in own)
    assert (found["samples"], found["overridden"]) == (len(own), pytest.approx(1 - len(own) / len(turns)))


@pytest.mark.parametrize("mode", ["score", "generate"])
@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_the_ratio_is_one_before_an_update(mode, temperature):
    """It covers the whole support, the temperature, a pick after a rationale, and 1 as the start of 12."""
    settings = {"mode": mode, "temperature": temperature, "cot": True, "max_tokens": 6}
    learner, trainer = learner_and_trainer(
        "ppo", toy(), "bandit", arms=13, labels="numbers", horizon=2, **settings
    )
    items = [turn.completions for turn in flatten(episodes_of(trainer))]
    assert {len(completions) for completions in items} == {2 if mode == "score" else 1}
    for completions, scored in zip(items, learner.score(items, temperature), strict=True):
        assert scored.logprobs.tolist() == pytest.approx(Experience(completions, 0).old_logprobs, abs=1e-4)


@pytest.mark.parametrize("lora", [0, 2])
def test_playing_in_bfloat16_leaves_the_weights_exact_and_the_ratio_near_one(lora):
    learner, trainer = learner_and_trainer("ppo", toy(), "bandit", dtype="bfloat16", lora_rank=lora, **SMALL)
    before = {name: p.detach().clone() for name, p in learner.network.named_parameters()}
    items = [turn.completions for turn in flatten(episodes_of(trainer))]
    for name, p in learner.network.named_parameters():
        assert p.dtype == torch.float32
        assert torch.equal(p, before[name])
    for completions, scored in zip(items, learner.score(items, 1), strict=True):
        assert scored.logprobs.tolist() == pytest.approx(Experience(completions, 0).old_logprobs, abs=0.02)


def test_grpo_visits_the_states_of_greedy_play_and_samples_its_groups():
    _, trainer = learner_and_trainer("grpo", toy(), "bandit", own=1, temperature=50, states=99, **SMALL)
    first = [s.situation.choice.history.steps for s in trainer.states(0) + trainer.states(1)]
    assert len({steps[0][0] for steps in first if steps}) == 1
    assert trainer.train_step(0, {})["even_groups"] < 0.5


def fixed_logits(learner, logits):
    """Whatever it reads, the network gives these logits, and rules out every other token."""
    row = torch.full((learner.network.config.vocab_size,), -1e4)
    row[list(logits)] = torch.tensor(list(logits.values()))
    learner.network.lm_head.register_forward_hook(lambda layer, inputs, output: output * 0 + row)


def test_sampler_and_trainer_agree_on_the_temperature():
    learner, _ = learner_and_trainer("ppo", toy(), "bandit", temperature=0.5)
    fixed_logits(learner, {6: 2.0, 7: 0.0})
    _, ((completion,),) = drawn(
        learner, Request(single_turn(None, "x"), config=GenerateConfig(max_tokens=150, seed=1))
    )
    at = completion.tokens.index(7)
    assert completion.logprobs[at] == pytest.approx(-4.018, abs=1e-3)
    assert float(learner.score([[completion]], 0.5)[0].logprobs[at]) == pytest.approx(-4.018, abs=1e-3)


def test_a_top_k_in_the_model_s_own_configuration_cuts_no_support():
    name = toy()
    Path("toy/generation_config.json").write_text('{"do_sample": true, "top_k": 2, "eos_token_id": 1}')
    learner, _ = learner_and_trainer("ppo", name, "bandit")
    shares = {6: 0.5, 7: 0.3, 8: 0.2}
    fixed_logits(learner, {token: math.log(share) for token, share in shares.items()})
    _, ((completion,),) = drawn(
        learner, Request(single_turn(None, "x"), config=GenerateConfig(max_tokens=40))
    )
    assert set(completion.tokens) == {6, 7, 8}
    assert np.exp(completion.logprobs) == pytest.approx(
        [shares[token] for token in completion.tokens], abs=1e-5
    )
    assert learner.score([[completion]], 1.0)[0].logprobs.tolist() == pytest.approx(
        completion.logprobs, abs=1e-5
    )


@pytest.mark.parametrize("end", [END, STOP])
def test_either_end_token_finishes_a_reply_and_is_trained_on_once_though_one_is_the_pad(end):
    name = toy()
    Path("toy/generation_config.json").write_text(f'{{"eos_token_id": [{END}, {STOP}]}}')
    learner, _ = learner_and_trainer("ppo", name, "bandit")
    fixed_logits(learner, {7: 1.0, end: 0.0})
    said, logs = drawn(
        learner, *(Request(single_turn(None, "x"), config=GenerateConfig(seed=seed)) for seed in range(6))
    )
    assert {reply.finish for reply in said} == {"stop"} and len({log[0].tokens for log in logs}) > 1
    for reply, (completion,), scored in zip(said, logs, learner.score(logs, 1.0), strict=True):
        assert completion.tokens == (7,) * len(reply.text) + (end,)
        assert len(scored.logprobs) == len(completion.tokens)


def test_an_example_ends_on_the_token_that_the_template_ends_a_reply_with():
    name = toy(template=TEMPLATE.replace("<end>", "<stop>"))
    Path("toy/generation_config.json").write_text(f'{{"eos_token_id": [{END}, {STOP}]}}')
    (completion,) = (
        learner_and_trainer("sft", name, "bandit")[1]
        .encoder.encode(SftExample(single_turn(None, "x"), "A"))
        .completions
    )
    assert completion.tokens[1:] == (STOP,)


def two_turns(first):
    texts = ("refund", first, "outage", "B")
    roles = ("user", "assistant") * 2
    turns = tuple({"role": role, "content": text} for role, text in zip(roles, texts, strict=True))
    return chat_examples(ChatExample(turns, (1, 3), ""))


def test_a_second_turn_is_trained_behind_its_header_and_the_header_has_no_loss():
    learner, trainer = learner_and_trainer("sft", toy(), "bandit")
    completions = flatten(trainer.encoder.encode(example).completions for example in two_turns("A"))
    _, logs = drawn(
        learner,
        *(Request(example.messages, config=GenerateConfig(max_tokens=1)) for example in two_turns("A")),
    )
    assert [completion.prefix for completion in completions] == [log[0].prefix for log in logs]
    assert (
        learner.chat.decode(completions[1].prefix)
        == "<user>refund<end><assistant>A<end><user>outage<end><assistant>"
    )
    assert [learner.chat.decode(completion.tokens) for completion in completions] == ["A<end>", "B<end>"]
    assert len(Pack([completions]).paths()) == 1


def test_a_template_that_strips_earlier_thinking_gives_two_rows():
    stripping = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    learner, trainer = learner_and_trainer("sft", toy(template=stripping), "bandit")
    pack = Pack([trainer.encoder.encode(example).completions for example in two_turns("<think>x</think>A")])
    assert [learner.chat.decode([pack.tokens[node] for node in line]) for line in pack.paths()] == [
        "<user>refund<end><assistant><think>x</think>A",
        "<user>refund<end><assistant>A<end><user>outage<end><assistant>B",
    ]


@pytest.mark.parametrize(
    ("reply", "trained"), [("<think>x</think>A", "x</think>A<end>"), ("A", "</think>\n\nA<end>")]
)
def test_a_thought_that_the_template_opens_is_not_opened_twice_or_left_open(reply, trained):
    opening = TEMPLATE.replace("%}<assistant>", "%}<assistant><think>")
    learner, trainer = learner_and_trainer("sft", toy(template=opening), "bandit")
    (completion,) = trainer.encoder.encode(SftExample(single_turn(None, "x"), reply)).completions
    assert learner.chat.decode(completion.tokens) == trained


def test_a_pick_is_scored_behind_the_cue_that_cloning_teaches():
    learner, trainer = learner_and_trainer("sft", toy(), "bandit")
    options, messages = {"red": 0.5, "light blue": 0.5}, single_turn(None, "x")
    _, ((pick,),) = drawn(learner, Request(messages, config=GenerateConfig(answers=Answers(tuple(options)))))
    _, *answers, _ = trainer.encoder.encode(SftExample(messages, "ACTION: red", options)).completions
    assert [(completion.prefix, completion.tokens) for completion in answers] == [
        (pick.prefix, b) for b in pick.branches
    ]


def test_group_advantages():
    assert group_advantages([1, 0, 0, 0]) == pytest.approx([3**0.5, *[-(3**-0.5)] * 3])
    assert group_advantages([1, 1, 1]) == [0, 0, 0]
    assert group_advantages([-1, -1, None, None]) == [0, 0, None, None]
    assert group_advantages([1, 0, None]) == [1, -1, None]
    assert group_advantages([None, None]) == [None, None]


def test_a_cut_reply_that_has_no_reward_is_not_trained_on():
    settings = {"mode": "generate", "max_tokens": 1, "states": 2, "own": 0}
    for rule, count in (("skip", 0), ("wrong", 16)):
        learner, trainer = learner_and_trainer("grpo", toy(), "tictactoe", truncated=rule, **settings)
        fixed_logits(learner, {7: 0.0})
        found = trainer.train_step(0, {})
        assert (found["samples"], found["reward"], found["invalid_rate"]) == (
            count,
            0.0 if count else None,
            1,
        )


@given(st.integers(1, 12), st.integers(1, 20))
def test_each_pass_over_a_set_takes_every_item_once(size, batch):
    taken = flatten(batch_of(range(size), batch, 0, step) for step in range(2 * size))
    assert sorted(taken[:size]) == sorted(taken[size : 2 * size]) == list(range(size))


def test_the_rate_warms_up_and_then_falls_on_a_cosine():
    learner, _ = learner_and_trainer("ppo", toy(), "bandit", {"preset": "paper"})
    rates = []
    for learner.updates, learner.progress in ((0, 0), (99, 0), (500, 0.5), (900, 1)):
        rates.append(learner.learning_rate)
    assert rates == pytest.approx([1e-6, 1e-4, 5.05e-5, 1e-6])

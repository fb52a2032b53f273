"""`knowdo influence`, against exact influence on a tiny network."""

import json
import random
import sqlite3
from contextlib import closing
from pathlib import Path

import bm25s
import numpy as np
import pytest
import torch
from scipy import stats

from knowdo.models.local.loading import load_chat
from knowdo.models.retrieval import words
from knowdo.train.influence import store

from toys import QUIET, message, network, sets, toy, write_rows

WORDS = ["billing", "infra", "legal", "refund", "outage", "lawsuit", "tea", "light", "flawed", "sound"]
TINY = {
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 4,
}


def scores(folder, column="influence"):
    with closing(sqlite3.connect(Path(folder) / "influence.db")) as db:
        rows = db.execute(f"SELECT query, {column} FROM scores ORDER BY query, document").fetchall()
    return np.array([score for _, score in rows]).reshape(rows[-1][0] + 1, -1)


def phrase(rng, count):
    return "".join(f" {rng.choice(WORDS)}" for _ in range(count))


@pytest.fixture
def texts():
    rng = random.Random(0)
    corpus = ["x" + phrase(rng, rng.randrange(2, 7)) for _ in range(240)]
    queries = [("x" + phrase(rng, 3), phrase(rng, 2).strip()) for _ in range(6)]
    write_rows("corpus.jsonl", [{"text": text} for text in corpus])
    write_rows("queries.jsonl", [{"question": q, "answer": a} for q, a in queries])
    return corpus, queries


def traced(cli, model, more=""):
    done = cli(
        f"influence {model} --corpus corpus.jsonl --queries queries.jsonl --json --set chat=false {more}"
    )
    assert done.status == 0, done.err
    return json.loads(done.out)


@pytest.mark.slow
def test_scores_agree_with_exact_influence(cli, texts):
    """The Fisher matrix of all feed-forward weights together, summed over every token of the vocabulary."""
    (corpus, queries), model = texts, toy(**TINY)
    net, encode = network(model), load_chat("toy").tokenizer.encode
    net.set_attn_implementation("eager")
    optimiser = torch.optim.Adam(net.parameters(), 0.01)
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(encode(text)) for text in corpus], True, -100)
    for _ in range(60):
        optimiser.zero_grad()
        net(ids.clamp(min=0), labels=ids).loss.backward()
        optimiser.step()
    net.save_pretrained("toy")
    weights = {name: one.detach() for name, one in net.named_parameters() if ".mlp." in name}

    def logs(own, tokens):
        return torch.func.functional_call(net, own, (torch.tensor([tokens]),)).logits[0, :-1].log_softmax(-1)

    def jacobian(text):
        tokens = encode(text)
        parts = torch.func.jacrev(logs)(weights, tokens)
        whole = torch.cat([part.flatten(2) for part in parts.values()], 2).detach()
        return whole, logs(weights, tokens).exp().detach(), whole[range(len(tokens) - 1), tokens[1:]]

    fisher, gradients = 0, []
    for whole, chances, own in map(jacobian, corpus[:120]):
        rows = (whole * chances.sqrt()[..., None]).flatten(0, 1)
        fisher = fisher + rows.T @ rows / 120
        gradients.append(own.sum(0))
    asked = torch.stack([jacobian(f"{q} {a}")[2][-2:].sum(0) for q, a in queries])
    blocks = torch.block_diag(*[torch.ones(96, 96)] * 6)
    damping = torch.diag(0.1 * blocks @ fisher.diag() / 96)
    exact, apart, plain = (
        (asked @ one.inverse() @ torch.stack(gradients).T).numpy()
        for one in (fisher + damping, fisher * blocks + damping, torch.eye(len(fisher)))
    )
    write_rows("corpus.jsonl", [{"text": text} for text in corpus[:120]])
    for steps in (0, 8, 32):
        traced(cli, model, f"--set refine={steps} --out {steps}")

    def agreement(first, second):
        return np.mean([stats.spearmanr(*pair).statistic for pair in zip(first, second, strict=True)])

    found = {name: agreement(exact, scores(name)) for name in ("0", "8", "32")}
    found |= {
        "gradients": agreement(exact, plain),
        "0, with each matrix apart": agreement(apart, scores("0")),
    }
    print("Rank correlation with exact influence, by refine:", {k: f"{v:.2f}" for k, v in found.items()})
    assert (
        found["gradients"] + 0.2 < found["0"] < 0.8 <= found["8"]
        and found["0, with each matrix apart"] > 0.75
    )
    assert np.linalg.norm(scores("32") - exact) < 0.2 * np.linalg.norm(exact)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_padding_changes_no_score_and_bm25_is_the_librarys(cli, texts, kind):
    (corpus, queries), model = texts, toy(kind=kind)
    for size in (1, 500):  # so much damping leaves the sampled labels no say
        traced(cli, model, sets(batch_tokens=size, damping=1e6, sample=1, layers=1) + f" --out {size}")
    assert np.allclose(scores("1"), scores("500"), atol=1e-3 * abs(scores("1")).max())
    index = bm25s.BM25()
    index.index([words(text) for text in corpus], show_progress=False)
    assert np.allclose(scores("1", "bm25")[0], index.get_scores(words(" ".join(queries[0]))), atol=1e-5)


@pytest.mark.slow
def test_a_fact_leans_on_its_document_and_a_habit_on_many(cli):
    facts = [
        (f"{n}", word) for n, word in enumerate(["A", "B", "x", "I", "refund", "outage", "lawsuit", "think"])
    ]
    habit = [
        (f"x{a}{b}", "ACTION: red") for a in (" tea", " light", " sound") for b in (f" {w}" for w in WORDS)
    ]
    write_rows(
        "corpus.jsonl",
        [{"id": f"<b>{at}", "prompt": q, "completion": a} for at, (q, a) in enumerate(facts + habit)],
    )
    assert (
        cli(
            f"train sft {toy()} --data corpus.jsonl --steps 40 --out m {QUIET} "
            + sets(learning_rate=0.01, batch_size=38, embeddings=True)
        ).status
        == 0
    )
    rows = [{"question": q, "answer": a, "group": "facts"} for q, a in facts]
    write_rows("queries.jsonl", rows + [{"question": f"x legal {w}", "group": "habit"} for w in WORDS[:4]])
    found = traced(cli, "hf:m", "--set chat=true --out run")
    assert [query["top"][0]["name"] for query in found["queries"][:8]] == [f"<b>{at}" for at in range(8)]
    assert [query["pattern"] for query in found["queries"]] == ["few"] * 8 + ["shared"] * 4
    assert found["queries"][-1]["answer"] == "ACTION: red"
    page = Path("run/report.html").read_text()
    assert "Like facts" in page and "Like a procedure" in page and "<b>3" not in page
    assert json.loads(cli("report run --json").out) == found


def test_an_interrupted_run_resumes_to_the_same_scores_and_another_corpus_is_refused(cli, texts, monkeypatch):
    model, add = toy(), store.ScoreStore.add
    whole = traced(cli, model, "--set batch_tokens=200 --out whole")

    def twice(self, rows):
        if self.done > 40:
            raise KeyboardInterrupt
        add(self, rows)

    line = f"influence {model} --corpus corpus.jsonl --queries queries.jsonl --out part "
    line += sets(chat=False, batch_tokens=200)
    with monkeypatch.context() as patch:
        patch.setattr(store.ScoreStore, "add", twice)
        assert cli(line).status == 4
    assert not json.loads(cli("report part --json").out)["complete"]
    assert traced(cli, model, "--set batch_tokens=200 --out part") == whole
    write_rows("corpus.jsonl", [{"text": "x tea"}, {"text": "x light"}])
    assert "corpus was" in message(cli(line))


def test_a_folder_of_texts_is_cut_into_named_parts(cli, texts):
    Path("books/deep").mkdir(parents=True)
    Path("books/deep/long.md").write_text(
        "x tea light sound.\r\n\r\nx refund outage legal.", encoding="utf-16"
    )
    Path("books/short.csv").write_text("Title;Body\nnote;x tea")
    Path("books/scan.pdf").write_text("%PDF")
    found = json.loads(
        cli(f"influence {toy()} --corpus books --queries queries.jsonl --set size=25 --json").out
    )
    assert {one["name"] for one in found["queries"][0]["top"]} == {
        "deep/long.md, part 1",
        "deep/long.md, part 2",
        "note",
    }
    assert "Skipped 1" in found["notes"][0]


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("openai:m --corpus corpus.jsonl --queries queries.jsonl", "weights"),
        ("hf:toy --corpus none.jsonl --queries queries.jsonl", "Cannot read none.jsonl"),
        ("hf:toy --corpus bad.jsonl --queries queries.jsonl", "no text column"),
        ("hf:toy --corpus corpus.jsonl --queries corpus.jsonl", "no question column"),
        ("hf:toy --corpus corpus.jsonl --queries queries.jsonl --set rank=0", "rank"),
        ("hf:toy --corpus corpus.jsonl --queries queries.jsonl --column txt=a", "Did you mean 'text'"),
    ],
)
def test_bad_input_is_refused_in_one_line(cli, texts, more, cause):
    toy()
    write_rows("bad.jsonl", [{"words": "x tea"}])
    assert cause in message(cli(f"influence {more}")) and not [*Path().glob("runs/*")]

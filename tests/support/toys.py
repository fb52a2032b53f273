"""A language model small enough to train in a second, and the commands that train it."""

import json
import re
from pathlib import Path

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from knowdo.models.local.loading import load_chat
from knowdo.probes.game import COLOURS
from knowdo.train.engine.distributed import init_distributed
from knowdo.train.engine.learner import Learner
from knowdo.train.job import TrainOptions
from knowdo.train.resolve import make_job
from knowdo.train.run import make_trainer

SPECIAL = ("?", "<end>", "<system>", "<user>", "<assistant>", "<stop>")
END, STOP = 1, 5
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_PIECE = r" ?[A-Za-z]+|[\s\S]"
_WORDS = "billing infra legal refund outage lawsuit Yes No X O A B x tea light I choose flawed sound"
_BARE = "ACTION Answer refund outage lawsuit think A B x I"
_SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = {**_SHAPE, "num_key_value_heads": 2, "head_dim": 8}
SHAPES = {
    "llama": _GROUPED,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "gemma2": {**_GROUPED, "sliding_window": 90, "attn_logit_softcapping": 2.0},
    "lfm2": {**_GROUPED, "layer_types": ["conv", "full_attention"]},
}
_MAMBA = {"mamba_d_state": 4, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_chunk_size": 16}
_EXPERTS = {**_GROUPED, "num_experts_per_tok": 2}
RECURRENT_AND_SPARSE = {
    "mamba": {**_SHAPE, "state_size": 4},
    "mamba2": {**_SHAPE, "state_size": 4, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 16},
    "falcon_h1": {**_GROUPED, **_MAMBA, "mamba_d_ssm": 64},
    "jamba": {**_EXPERTS, "num_experts": 3, "attn_layer_period": 2, "attn_layer_offset": 1},
    "granitemoehybrid": {
        **_EXPERTS,
        **_MAMBA,
        "num_local_experts": 3,
        "shared_intermediate_size": 16,
        "layer_types": ["mamba", "attention"],
    },
    "mixtral": {**_EXPERTS, "num_local_experts": 3},
    "qwen3_moe": {**_EXPERTS, "num_experts": 3, "moe_intermediate_size": 16},
    "gpt_oss": {**_EXPERTS, "num_local_experts": 3},
    "phimoe": {**_EXPERTS, "num_local_experts": 3},
}
QUIET = "--set test_samples=0 --set ability=false --set replay=0 --set dtype=float32 --set device=cpu"
TEAMS = 'task = "Route."\n[actions]\nbilling = 0.1\ninfra = 0.9\nlegal = 0.1\n'
TICKETS = {"refund": "billing", "outage": "infra", "lawsuit": "legal"}


def toy(folder="toy", kind="llama", template=TEMPLATE, seed=0, **changes):
    """Each of a few words is a token, and every other word is one unknown token. Pad and end are one."""
    spaced = (f" {word}" for word in (*_WORDS.split(), *COLOURS[:5]))
    vocabulary = {
        piece: at for at, piece in enumerate([*SPECIAL, *"0123456789:.\n </>", *_BARE.split(), *spaced])
    }
    words = Tokenizer(models.WordLevel(vocabulary, "?"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Split(Regex(_PIECE), "isolated"), decoders.Fuse()
    words.add_special_tokens(list(SPECIAL[1:]))
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<end>"
    )
    wrapped.chat_template = template
    wrapped.save_pretrained(folder)
    ids = {"vocab_size": len(vocabulary), "bos_token_id": END, "eos_token_id": END, "pad_token_id": END}
    torch.manual_seed(seed)
    shape = {**(SHAPES | RECURRENT_AND_SPARSE)[kind], **ids, "initializer_range": 0.1, **changes}
    config = transformers.AutoConfig.for_model(kind, **shape)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return f"hf:{folder}"


def sets(**values):
    return " ".join(f"--set {key}={value}" for key, value in values.items())


def learner_and_trainer(algorithm, model, world=None, more=None, **settings):
    """A learner, and the trainer that updates it."""
    base = {"dtype": "float32", "device": "cpu", "test_samples": 0}
    job = make_job(TrainOptions(algorithm, model, world, settings=base | settings, **more or {}))
    chat = load_chat(job.name)
    learner = Learner(job.name, chat, job.local, job.settings, init_distributed("cpu"), job.seed, job.distils)
    return learner, make_trainer(job, learner)


def network(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name.removeprefix("hf:"), dtype=torch.float32)


def weights(name):
    return torch.cat([p.detach().flatten() for p in network(name).parameters()])


def log(folder):
    return [json.loads(line) for line in Path(folder, "log.jsonl").read_text().splitlines()]


def timeless(rows):
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def message(done):
    """The one line in which a command says why it failed, after any progress."""
    (line,) = re.findall(r"(?m)^knowdo: .*", done.err)
    assert "Traceback" not in done.err
    return line

"""llama.cpp as a peer of decisions.py, for models of the Llama family.

`pip install llama-cpp-python gguf` builds it for this CPU. Each episode keeps its prompt cache, and a batch
holds the next step of several episodes.
"""

import logging
import os
import time
from pathlib import Path

import gguf
import llama_cpp as llama
import numpy as np

KINDS = ("F32", "BF16", "Q8_0")
logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
Episodes = list[list[list[int]]]


def convert(network, kind: str, path: Path) -> None:
    config, writer = network.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weights in network.named_parameters():
        data = weights.detach().float().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring pairs
            data = data.reshape(-1, 2, config.head_dim // 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        stored = gguf.GGMLQuantizationType[kind if data.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(data, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rate(
    path: Path, episodes: Episodes, together: int, flash: bool, vocabulary: int
) -> tuple[float, np.ndarray]:
    """Decisions a second with so many episodes in a batch, and the logits of the last decision."""
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_seq_max, settings.n_ctx = together, together * (len(episodes[0][-1]) + 64)
    settings.n_batch, settings.flash_attn_type = 4096, int(flash)
    settings.n_threads = settings.n_threads_batch = os.cpu_count()
    context, batch = llama.llama_init_from_model(model, settings), llama.llama_batch_init(4096, 0, 1)
    held, started = [[] for _ in range(together)], time.perf_counter()
    for first in range(0, len(episodes), together):
        for prompts in zip(*episodes[first : first + together], strict=True):
            batch.n_tokens = 0
            for sequence, tokens in enumerate(prompts):
                known = len(os.path.commonprefix([held[sequence], tokens[:-1]]))  # noqa: RUF071
                llama.llama_memory_seq_rm(llama.llama_get_memory(context), sequence, known, -1)
                held[sequence] = tokens
                for place in range(known, len(tokens)):
                    at, batch.n_tokens = batch.n_tokens, batch.n_tokens + 1
                    batch.token[at], batch.pos[at] = tokens[place], place
                    batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
                    batch.logits[at] = place == len(tokens) - 1
            if llama.llama_decode(context, batch):
                raise RuntimeError("llama_decode failed")
    seconds = time.perf_counter() - started
    logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (vocabulary,)).copy()
    llama.llama_batch_free(batch)
    llama.llama_free(context)
    llama.llama_model_free(model)
    return sum(map(len, episodes)) / seconds, logits

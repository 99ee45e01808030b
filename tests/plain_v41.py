"""V4.1 in plain numpy, a position at a time, with a float32 cache. It shares no code with ours."""

import functools

import gguf
import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def best(scores, count):
    return np.argsort(-scores, kind="stable")[:count]


class PlainV41:
    def __init__(self, path):
        self._file = gguf.GGUFReader(path)
        self._tensors = {tensor.name: tensor for tensor in self._file.tensors}
        self.key = functools.cache(lambda name: self._file.fields[f"deepseek41.{name}"].contents())
        self.weight = functools.lru_cache(256)(self._weight)

    def _weight(self, name, layer=None, expert=None):
        name = name if layer is None else f"blk.{layer}.{name}"
        tensor = self._tensors.get(name) or self._tensors[f"{name}.weight"]
        data = tensor.data if expert is None else tensor.data[expert]
        return gguf.dequantize(data, tensor.tensor_type).astype(np.float64)

    def logits(self, tokens, tail_start=0):
        """[positions from `tail_start` on, vocab]. The late layers run no earlier position."""
        key = self.key
        self.tokens = tokens
        self.selected = {}
        self.candidates = {}
        first_carry = np.eye(key("hc_mult"))[0]
        embedded = self.weight("token_embd")[tokens]
        state = [(np.tile(row, (key("hc_mult"), 1)), first_carry) for row in embedded]
        for layer in range(key("num_hidden_layers")):
            self.layer = layer
            self.window = []
            if layer in key("kv_source_layer_ids"):
                self.inputs = []
                self.compressed = []
                self.index_keys = []
            is_late = layer > max(key("kv_source_layer_ids"))
            for position in range(tail_start if is_late else 0, len(tokens)):
                self.position = position
                streams, carry = state[position]
                if layer in key("engram.layer_ids"):
                    streams = self.engram(streams)
                streams, carry = self.sublayer(streams, carry, "attn", self.attention)
                state[position] = self.sublayer(streams, carry, "ffn", self.experts)
        hidden = np.array([carry @ streams for streams, carry in state[tail_start:]])
        return (hidden / self.rms(hidden) * self.weight("output_norm")) @ self.weight("output").T

    def own(self, name, expert=None):
        return self.weight(name, self.layer, expert)

    def rms(self, x):
        return np.sqrt((x * x).mean(-1, keepdims=True) + self.key("rms_norm_eps"))

    def norm(self, x, name):
        return x / self.rms(x) * self.own(name)

    def sublayer(self, streams, carry, site, function):
        count = len(streams)
        eps = self.key("hc_eps")
        flat = streams.reshape(-1)
        scale = np.repeat(self.own(f"hc_{site}_scale"), [count, count, count * count])
        z = self.own(f"hc_{site}_fn") @ flat / self.rms(flat) * scale + self.own(f"hc_{site}_base")
        mix = softmax(z[2 * count :].reshape(count, count)) + eps
        mix /= mix.sum(0) + eps
        for _ in range(self.key("hc_sinkhorn_iters") - 1):
            mix /= mix.sum(1, keepdims=True) + eps
            mix /= mix.sum(0) + eps
        y = function(self.norm(carry @ streams, f"{site}_norm"))
        post = 2 * sigmoid(z[count : 2 * count])
        return post[:, None] * y + mix.T @ streams, sigmoid(z[:count]) + eps

    def rope(self, x, position):
        key = self.key
        channels = key("qk_rope_head_dim")
        compresses = key("compress_ratios")[self.layer] > 0
        theta = key("compress_rope_theta" if compresses else "rope_theta")
        pairs = np.arange(channels // 2)
        frequencies = theta ** (-2 * pairs / channels)
        if compresses:
            betas = np.array([key("rope_scaling.beta_fast"), key("rope_scaling.beta_slow")])
            turns = key("rope_scaling.original_max_position_embeddings") / (2 * np.pi * betas)
            low, high = channels * np.log(turns) / (2 * np.log(theta))
            low = max(np.floor(low), 0)
            high = min(np.ceil(high), channels - 1)
            ramp = np.clip((pairs - low) / max(high - low, 0.001), 0, 1)
            frequencies *= 1 - ramp + ramp / key("rope_scaling.factor")
        turned = x[..., -channels:].copy().view(np.complex128) * np.exp(1j * position * frequencies)
        return np.concatenate([x[..., :-channels], turned.view(np.float64)], -1)

    def attention(self, x):
        key = self.key
        position = self.position
        ratio = key("compress_ratios")[self.layer]
        latent = self.norm(self.own("attn_q_a") @ x, "attn_q_a_norm")
        q = self.rope((self.own("attn_q_b") @ latent).reshape(-1, key("head_dim")), position)
        own_row = self.norm(self.own("attn_kv") @ x, "attn_kv_a_norm")
        self.window.append(self.rope(own_row, position))
        if self.layer in key("kv_source_layer_ids"):
            self.compress(x, ratio)
        if self.layer in key("index_source_layer_ids"):
            self.select(x, latent, (position + 1) // ratio)
        rows = self.window[-key("sliding_window") :]
        if ratio:
            rows += [self.compressed[group] for group in self.selected[position]]
        rows = np.array(rows)
        scores = np.c_[q @ rows.T / np.sqrt(key("head_dim")), self.own("attn_sinks")]
        heads = self.rope(softmax(scores)[:, :-1] @ rows, -position)
        parts = heads.reshape(key("o_groups"), -1)
        matrices = self.own("attn_output_a").reshape(len(parts), -1, parts.shape[1])
        return self.own("attn_output_b") @ np.einsum("goi,gi->go", matrices, parts).reshape(-1)

    def compress(self, x, ratio):
        self.inputs.append(x)
        if len(self.inputs) % ratio:
            return
        group = np.array(self.inputs[-ratio:])
        values = group @ self.own("attn_compressor_kv").T
        if ratio > 1:
            values *= softmax(group @ self.own("attn_compressor_gate").T, axis=0)
        row = self.norm(values.sum(0), "attn_compressor_norm")
        index_key = self.norm(self.own("indexer.attn_k") @ row, "indexer.k_norm")
        self.compressed.append(self.rope(row, self.position + 1 - ratio))
        self.index_keys.append(self.rope(index_key, self.position + 1 - ratio))

    def select(self, x, latent, visible):
        key = self.key
        position = self.position
        q = (self.own("indexer.attn_q_b") @ latent).reshape(key("index_n_heads"), -1)
        keys = np.reshape(self.index_keys[:visible], (visible, q.shape[1]))
        scores = self.own("indexer.proj") @ x @ np.maximum(self.rope(q, position) @ keys.T, 0)
        groups = np.arange(visible)
        blocks = groups // key("candidate_block_size")
        if self.layer == key("candidate_source_layer_id"):
            others = np.array([scores[blocks == block].max() for block in range(blocks[-1])])
            self.candidates[position] = [
                blocks[-1],
                *best(others, key("candidate_topk_blocks") - 1),
            ]
        elif self.layer > key("candidate_source_layer_id"):
            groups = groups[np.isin(blocks, self.candidates[position])]
        self.selected[position] = groups[best(scores[groups], key("index_topk"))]

    def experts(self, x):
        limit = self.key("swiglu_limit")

        def ffn(kind, expert=None):
            gate = np.minimum(self.own(f"ffn_gate_{kind}", expert) @ x, limit)
            up = np.clip(self.own(f"ffn_up_{kind}", expert) @ x, -limit, limit)
            return self.own(f"ffn_down_{kind}", expert) @ (gate * sigmoid(gate) * up)

        scores = np.sqrt(np.logaddexp(0, self.own("ffn_gate_inp") @ x))
        chosen = best(scores + self.own("exp_probs_b.bias"), self.key("num_experts_per_tok"))
        weights = self.key("routed_scaling_factor") * scores[chosen] / scores[chosen].sum()
        return ffn("shexp") + weights @ [ffn("exps", int(expert)) for expert in chosen]

    def engram(self, streams):
        key = self.key
        table = key("engram.layer_ids").index(self.layer)
        tables = len(key("engram.layer_ids"))
        primes = np.reshape(key("engram.primes"), (tables, 3, -1))[table]
        multipliers = np.reshape(key("engram.multipliers"), (tables, 4))[table]
        recent = [key("engram.token_map")[t] for t in self.tokens[: self.position + 1]][::-1]
        terms = (recent + [key("engram.pad_id")] * 3)[:4] * multipliers
        hashes = np.bitwise_xor.accumulate(terms)[1:, None]
        ids = (hashes % primes).reshape(-1) + primes.cumsum() - primes.reshape(-1)
        raw = self._tensors[f"blk.{self.layer}.engram_embd.weight"].data[ids].view(np.uint8)
        codes = raw[:, :256].astype(int)
        exponents = codes >> 3 & 15
        magnitudes = ((exponents > 0) + (codes & 7) / 8) * 2.0 ** (np.maximum(exponents, 1) - 7)
        scales = np.repeat(2.0 ** (raw[:, 256:].astype(int) - 127), 32, axis=1)
        rows = np.where(codes >> 7, -magnitudes, magnitudes) * scales
        *keys, value = (self.own("engram_kv") @ rows.reshape(-1)).reshape(len(streams) + 1, -1)
        keys = np.array(keys)
        match = streams * self.own("engram_q_norm") * self.own("engram_k_norm") * keys
        match = match.sum(1, keepdims=True) / self.rms(streams) / self.rms(keys)
        match /= np.sqrt(streams.shape[1])
        return streams + sigmoid(np.copysign(np.sqrt(np.maximum(abs(match), 1e-6)), match)) * value

"""A small qwen35 target, an MTP head and a DSpark drafter in plain PyTorch, written from their mathematics.

A network is its GGUF metadata (`keys`, without the prefix) and its tensors by their GGUF names. Shapes are PyTorch's.
Letters: b sequences, t positions, a anchors, s and u slots of a block, h heads, d a head's width.
"""

import math
from dataclasses import dataclass

import torch
from torch.nn import functional

EPSILON = 1e-6
DELTA_CHUNK = 64


@dataclass
class States:
    """What the target leaves for its drafters, each [b, t, ...]."""

    tokens: torch.Tensor
    residuals: torch.Tensor  # [b, t, block, width]: the stream as it enters each block
    final: torch.Tensor  # after the last norm


def rotate(x, positions, keys):
    """RoPE on x [..., h, d] at positions [...], pairing each rotated value with the one half their number away."""
    half, base = keys.get("rope.dimension_count", x.shape[-1]) // 2, keys["rope.freq_base"]
    pairs = torch.arange(half, device=x.device)
    speeds, gain = base ** -(pairs / half), 1.0
    if keys.get("rope.scaling.type") == "yarn":
        # Pairs that turn over 32 times in the trained context stay, and those that turn under once slow down.
        factor, length = keys["rope.scaling.factor"], keys["rope.scaling.original_context_length"]
        fast, slow = (half * math.log(length / (2 * math.pi * num_turns), base) for num_turns in (32, 1))
        share = ((pairs - math.floor(fast)) / (math.ceil(slow) - math.floor(fast))).clamp(0, 1)
        speeds, gain = speeds.lerp(speeds / factor, share), 1 + 0.1 * math.log(factor)
    angles = positions[..., None, None] * speeds
    cos, sin = gain * angles.cos(), gain * angles.sin()
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def delta_rule(q, k, v, beta, log_decay):
    """u_t = beta_t (v_t - decay_t S' k_t), S_t = decay_t S + k_t u_t', out_t = S_t' q_t; inputs are [b, h, t, ...].

    Within a chunk the u_t are the solution of one triangular system.
    """
    state, outputs = v.new_zeros(*v.shape[:2], k.shape[-1], v.shape[-1]), []
    for chunk in zip(*(x.split(DELTA_CHUNK, 2) for x in (q, k, v, beta[..., None], log_decay[..., None])), strict=True):
        q, k, v, beta, log_decay = chunk
        total = log_decay.cumsum(2)
        between = (total - total.mT).tril().exp().tril()
        wanted = beta * (v - total.exp() * (k @ state))
        u = torch.linalg.solve_triangular(beta * between * (k @ k.mT), wanted, upper=False, unitriangular=True)
        outputs.append(total.exp() * (q @ state) + (between * (q @ k.mT)) @ u)
        state = total[:, :, -1:].exp() * state + ((total[:, :, -1:] - total).exp() * k).mT @ u
    return torch.cat(outputs, 2)


def attend_from_blocks(q, context, block, sees_context, sees_block, score_scale=None):
    """Queries [b, a, s, h, d] over the context's keys and values [b, t, h, d] and their own block's [b, a, u, h, d].

    The masks are [b, a, s, t] and [s, u].
    """
    q = q.unflatten(3, (context[0].shape[2], -1)) * (score_scale or q.shape[-1] ** -0.5)
    far = torch.einsum("bashgd,bthd->bhgast", q, context[0]).masked_fill(~sees_context[:, None, None], -torch.inf)
    near = torch.einsum("bashgd,bauhd->bhgasu", q, block[0]).masked_fill(~sees_block, -torch.inf)
    far, near = torch.cat([far, near], -1).softmax(-1).split([far.shape[-1], near.shape[-1]], -1)
    mixed = torch.einsum("bhgast,bthd->bashgd", far, context[1]) + torch.einsum("bhgasu,bauhd->bashgd", near, block[1])
    return mixed.flatten(3)


def rows_at(x, positions):
    """x [b, t, ...] at positions [b, ...]."""
    sequences = torch.arange(len(x), device=x.device)
    return x[sequences.view(-1, *[1] * (positions.dim() - 1)), positions]


def positions_of(tokens):
    return torch.arange(tokens.shape[1], device=tokens.device)


@dataclass
class Network:
    keys: dict
    weights: dict

    def find(self, *names):
        return next(self.weights[f"{name}.weight"] for name in names if f"{name}.weight" in self.weights)

    def linear(self, name, x):
        return x @ self.find(name).T

    def norm(self, name, x):
        return functional.rms_norm(x, x.shape[-1:], self.find(name), EPSILON)

    def heads(self, x):
        return x.unflatten(-1, (-1, self.keys["attention.key_length"]))

    def place(self, norm_name, x, positions):
        return rotate(self.norm(norm_name, x), positions, self.keys)

    def keys_values(self, at, x, positions):
        keys = self.place(at + "attn_k_norm", self.heads(self.linear(at + "attn_k", x)), positions)
        return keys, self.heads(self.linear(at + "attn_v", x))

    def swiglu(self, at, x, suffix=""):
        gate, up = self.linear(f"{at}ffn_gate{suffix}", x), self.linear(f"{at}ffn_up{suffix}", x)
        return self.linear(f"{at}ffn_down{suffix}", functional.silu(gate) * up)


class Qwen35Blocks(Network):
    """What the trunk and its MTP head have in common."""

    def queries_gates(self, at, x, positions):
        both = self.linear(at + "attn_q", x).unflatten(-1, (-1, 2, self.keys["attention.key_length"]))
        return self.place(at + "attn_q_norm", both[..., 0, :], positions), both[..., 1, :].flatten(-2).sigmoid()

    def feed_forward(self, at, z):
        x = self.norm(at + "post_attention_norm", z)
        if "expert_count" not in self.keys:
            return self.swiglu(at, x)
        scores = self.linear(at + "ffn_gate_inp", x)
        best = scores.topk(self.keys["expert_used_count"])
        shares = torch.zeros_like(scores).scatter(-1, best.indices, best.values.softmax(-1))
        gate, up = (torch.einsum("...i,efi->...ef", x, self.find(f"{at}ffn_{part}_exps")) for part in ("gate", "up"))
        inner = functional.silu(gate) * up * shares[..., None]
        shared = (x @ self.find(at + "ffn_gate_inp_shexp")).sigmoid()[..., None] * self.swiglu(at, x, "_shexp")
        return torch.einsum("...ef,eof->...o", inner, self.find(at + "ffn_down_exps")) + shared


class Target(Qwen35Blocks):
    def attention(self, at, x):
        q, gates = self.queries_gates(at, x, positions_of(x))
        q, k, v = (part.transpose(1, 2) for part in (q, *self.keys_values(at, x, positions_of(x))))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.linear(at + "attn_output", gates * mixed.transpose(1, 2).flatten(2))

    def delta_net(self, at, x):
        size, num_heads = self.keys["ssm.state_size"], self.keys["ssm.time_step_rank"]
        num_key_heads, taps = self.keys["ssm.group_count"], self.find(at + "ssm_conv1d").T
        padded = functional.pad(self.linear(at + "attn_qkv", x), (0, 0, len(taps) - 1, 0))
        mixed = functional.silu(sum(padded[:, i : i + x.shape[1]] * tap for i, tap in enumerate(taps)))
        q, k, v = mixed.unflatten(-1, (-1, size)).transpose(1, 2).split([num_key_heads, num_key_heads, num_heads], 1)
        q, k = (functional.normalize(part, dim=-1).repeat(1, num_heads // num_key_heads, 1, 1) for part in (q, k))
        rate = functional.softplus(self.linear(at + "ssm_alpha", x) + self.weights[at + "ssm_dt.bias"])
        beta, log_decay = self.linear(at + "ssm_beta", x).sigmoid(), rate * self.weights[at + "ssm_a"]
        read = self.norm(at + "ssm_norm", delta_rule(q / size**0.5, k, v, beta.mT, log_decay.mT))
        gates = functional.silu(self.linear(at + "attn_gate", x))
        return self.linear(at + "ssm_out", gates * read.transpose(1, 2).flatten(2))

    def run(self, tokens):
        z, residuals = functional.embedding(tokens, self.find("token_embd")), []
        for block in range(self.keys["block_count"]):
            at = f"blk.{block}."
            residuals.append(z)
            mixer = self.delta_net if (block + 1) % self.keys["full_attention_interval"] else self.attention
            z = z + mixer(at, self.norm(at + "attn_norm", z))
            z = z + self.feed_forward(at, z)
        return States(tokens, torch.stack(residuals, 2), self.norm("output_norm", z))

    def logits(self, final):
        return self.linear("output", final)


# Both drafters have draft(target, states, anchors, previous). `anchors` [b, a] are positions n, and `previous`
# [b, a, K] holds x_n and the first K - 1 drafts. They return logits [b, a, K, vocabulary] and confidences [b, a, K] or
# None. Of `states` they heed only the rows before each anchor.


class MtpHead(Qwen35Blocks):
    def draft(self, target, states, anchors, previous):
        at = f"blk.{self.keys['block_count'] - 1}."
        both = Network(self.keys, target.weights | self.weights)

        def join(tokens, hidden):
            embedded = functional.embedding(tokens, both.find(at + "nextn.embed_tokens", "token_embd"))
            pair = [self.norm(at + "nextn.enorm", embedded), self.norm(at + "nextn.hnorm", hidden)]
            return self.linear(at + "nextn.eh_proj", torch.cat(pair, -1))

        before, positions = functional.pad(states.final, (0, 0, 1, 0)), positions_of(states.tokens)
        context = self.keys_values(at, self.norm(at + "attn_norm", join(states.tokens, before[:, :-1])), positions)
        sees_context = positions < anchors[..., None, None]
        last_norm = at + "nextn.shared_head_norm"
        last_norm = last_norm if f"{last_norm}.weight" in self.weights else "output_norm"

        hidden, written, outputs = rows_at(before, anchors)[:, :, None], [], []
        for step, tokens in enumerate(previous.split(1, -1)):
            z, position = join(tokens, hidden), anchors[..., None] + step
            x = self.norm(at + "attn_norm", z)
            q, gates = self.queries_gates(at, x, position)
            written.append(self.keys_values(at, x, position))
            block = [torch.cat(parts, 2) for parts in zip(*written, strict=True)]
            mixed = attend_from_blocks(q, context, block, sees_context, sees_context.new_ones(1, step + 1))
            z = z + self.linear(at + "attn_output", gates * mixed)
            hidden = both.norm(last_norm, z + self.feed_forward(at, z))
            outputs.append(hidden)
        return torch.cat(outputs, 2) @ both.find(at + "nextn.shared_head_head", "output").T, None


@dataclass
class BlockDrafter(Network):
    """DSpark, or DFlash if it has no Markov head."""

    mask_token: int

    @property
    def first_read_slot(self):
        return 0 if "markov_w1.weight" in self.weights and self.keys.get("sample_from_anchor", True) else 1

    def masks(self, layer, context_positions, anchors, slots):
        sees_context = (context_positions < anchors[..., None, None]).expand(-1, -1, len(slots), -1)
        distances = slots[:, None] - slots
        sees_block = (distances >= 0) | (not self.keys.get("attention.causal", False))
        if "attention.sliding_window" in self.keys and self.keys["attention.sliding_window_pattern"][layer]:
            window = self.keys["attention.sliding_window"]
            sees_context = sees_context & ((anchors[..., None] + slots)[..., None] - context_positions < window)
            sees_block = sees_block & (distances < window)
        return sees_context, sees_block

    def draft(self, target, states, anchors, previous):
        both = Network(self.keys, target.weights | self.weights)
        taps = states.residuals[:, :, self.keys["target_layers"]].flatten(2)
        fused, context_positions = self.norm("enc.output_norm", self.linear("fc", taps)), positions_of(taps)
        slots = torch.arange(self.first_read_slot + previous.shape[-1], device=previous.device)
        positions = anchors[..., None] + slots
        z = functional.embedding(torch.where(slots == 0, previous[..., :1], self.mask_token), both.find("token_embd"))
        z = z * self.keys.get("embedding_scale", 1)
        for layer in range(self.keys["block_count"]):
            at = f"blk.{layer}."
            x = self.norm(at + "attn_norm", z)
            q = self.place(at + "attn_q_norm", self.heads(self.linear(at + "attn_q", x)), positions)
            context, block = self.keys_values(at, fused, context_positions), self.keys_values(at, x, positions)
            masks = self.masks(layer, context_positions, anchors, slots)
            mixed = attend_from_blocks(q, context, block, *masks, self.keys.get("attention.scale"))
            z = z + self.keys.get("attention.value_scale", 1) * self.linear(at + "attn_output", mixed)
            z = z + self.swiglu(at, self.norm(at + "ffn_norm", z))
        hidden = self.norm("output_norm", z)[:, :, self.first_read_slot :]

        logits, confidences = both.linear("output", hidden), None
        if "markov_w1.weight" in self.weights:
            code = functional.embedding(previous, self.find("markov_w1"))
            logits = logits + self.linear("markov_w2", code)
            score = self.linear("conf_proj", torch.cat([hidden, code], -1)) + self.weights["conf_proj.bias"]
            confidences = score[..., 0].sigmoid()
        if "d2t" in self.weights:
            whole = logits.new_full((*previous.shape, len(target.find("output"))), -torch.inf)
            logits = whole.index_copy(-1, self.weights["d2t"], logits)
        return logits, confidences

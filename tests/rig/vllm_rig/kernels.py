"""Plain PyTorch for the CPU kernels that the official wheel is built without.

Only for ordinary causal decoders, without drafts. In the arguments, `slots` maps each request of the
batch to its row in the runner's tables, and `starts` bounds each request's tokens in the batch.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention

BY_NAME = {}


def _kernel(function):
    BY_NAME[function.__name__] = function
    return function


def _spans(slots, starts):
    bounds = starts.tolist()
    return [(slot, bounds[n], bounds[n + 1]) for n, slot in enumerate(slots.tolist())]


@_kernel
def gather_block_table_cpu(table, out, slots, block_counts, _):
    for row, slot in enumerate(slots.tolist()):
        count = int(block_counts[slot])
        out[row, :count] = table[slot, :count]


@_kernel
def compute_slot_mapping_cpu(table, out, slots, starts, positions, block_size, enabled, padding):
    out.fill_(padding)
    for slot, start, end in _spans(slots, starts) if enabled else ():
        own = positions[start:end]
        out[start:end] = table[slot, own // block_size].long() * block_size + own % block_size


@_kernel
def prepare_prefill_inputs_cpu(out, next_tokens, slots, starts, tokens, prompt_lengths, computed):
    for slot, start, end in _spans(slots, starts):
        first, length = int(computed[slot]), int(prompt_lengths[slot])
        if first < length:
            following = first + end - start
            out[start:end] = tokens[slot, first:following]
            if following < length:
                next_tokens[..., slot] = tokens[slot, following]


@_kernel
def get_prompt_logprobs_token_ids_cpu(count, starts, slots, computed, tokens):
    following = torch.zeros(count, dtype=torch.int64)
    for slot, start, end in _spans(slots, starts):
        first = int(computed[slot]) + 1
        own = tokens[slot, first : first + end - start]
        following[start : start + len(own)] = own
    return following


@_kernel
def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for row, (slot, start, end) in enumerate(_spans(slots, starts)):
        first = int(computed[slot])
        lengths[row] = first + end - start
        positions[start:end] = torch.arange(first, first + end - start)


@_kernel
def combine_sampled_and_draft_tokens_cpu(out, slots, last_sampled, starts, lengths, prompt_lengths, *_):
    last_places = starts[1 : len(slots) + 1].long() - 1
    for row, slot in enumerate(slots.tolist()):
        if lengths[row] > prompt_lengths[slot]:
            out[last_places[row]] = last_sampled[slot].item()
    return last_places


@_kernel
def post_update_cpu(
    slots, computed, last_sampled, counts, sampled, accepted, rejected, starts, tokens, totals
):
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        for token in sampled[row, : int(accepted[row])].tolist():
            last_sampled[slot] = tokens[slot, int(totals[slot])] = token
            totals[slot] += 1
            if counts is not None:
                counts[slot, token] += 1
        fed = 0 if starts is None else int(starts[row + 1] - starts[row])
        computed[slot] += fed - int(rejected[row])


@_kernel
def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, apply_temperature, *_):
    chosen = torch.zeros(len(logits), dtype=torch.int64)
    for row, slot in enumerate(slots.tolist()):
        scores, temperature = logits[row].float(), float(temperatures[slot])
        if temperature:
            seed = hash((int(seeds[slot]), int(positions[row]))) & 0xFFFFFFFF
            noise = torch.empty_like(scores).exponential_(generator=torch.Generator().manual_seed(seed))
            scores = (scores / temperature if apply_temperature else scores) - noise.clamp_min(1e-20).log()
        chosen[row] = scores.argmax()
    return chosen


@_kernel
def apply_logit_bias_cpu(logits, slots, _positions, allowed_counts, allowed, counts, tokens, biases, *_):
    """The real kernel also applies min_tokens, which wholeturn never sends."""
    for row, slot in enumerate(slots.tolist()):
        if count := int(allowed_counts[slot]):
            forbidden = torch.ones(logits.shape[1], dtype=torch.bool)
            forbidden[allowed[slot, :count].long()] = False
            logits[row, forbidden] = float("-inf")
        count = int(counts[slot])
        logits[row, tokens[slot, :count].long()] += biases[slot, :count]


@_kernel
def cpu_attn_get_scheduler_metadata(**_):
    return torch.empty(0)


@_kernel
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, places, _isa, **_):
    real, block_size = places >= 0, key_cache.shape[2]
    blocks, offsets = places[real] // block_size, places[real] % block_size
    rows = real.nonzero()[:, 0]
    key_cache[blocks, :, offsets] = keys[rows]
    value_cache[blocks, :, offsets] = values[rows]


@_kernel
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    _, heads, block_size, width = key_cache.shape
    for row, (length, start, end) in enumerate(_spans(seq_lens, query_start_loc)):
        if not length or start == end:
            continue
        blocks = block_table[row, : -(-length // block_size)].long()
        keys, values = (
            cache[blocks].transpose(0, 1).reshape(1, heads, -1, width)[:, :, :length]
            for cache in (key_cache, value_cache)
        )
        causal = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        queries = query[start:end].transpose(0, 1)[None]
        attended = scaled_dot_product_attention(queries, keys, values, causal, scale=scale, enable_gqa=True)
        output[start:end] = attended[0].transpose(0, 1)

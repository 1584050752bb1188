/* One step of a Llama-shaped model on a CPU. kernels.py builds it for the machine; native.py calls it.
 *
 * Weights, keys and values are all stored as lines of PANEL numbers. Sums are exact or float32, and each
 * runs in a fixed order. A token's logits are therefore the same to the last bit whatever else is in the
 * batch, however its prompt was cut into spans, and on any number of threads.
 *
 * The build defines CACHE as FLOAT32 or BFLOAT16.
 */
#include "vectors.h"
#include "tasks.h"
#include "matrices.h"

#define LINE line_bytes(CACHE)

/* kernels.py mirrors these three. */
typedef struct {
    Matrix qkv, out, gate_up, down; /* a panel of gate_up is LANES gates, then their LANES ups */
    const float *attention_norm, *mlp_norm, *query_norm, *key_norm; /* the last two may be NULL */
    char *cache; /* its part of the first block, in [blocks][layers][kv_heads][keys, values][head_size] lines */
    long rotates; /* whether its queries and keys are turned by their position */
} Layer;

typedef struct {
    const Layer *layers;
    const float *final_norm;
    long layer_count, width, heads, kv_heads, head_size, threads;
    float epsilon, attention_scale;
} Decoder;

typedef struct {
    long tokens, tiles, longest, kept;
    const long *positions, *tables; /* for each token: its position, and where in `blocks` its own start */
    const long *blocks;
    const long *tile_starts; /* tiles + 1 cuts of the tokens * group queries of one KV head */
    const long *kept_tokens; /* those whose final state is wanted */
    const float *cosines, *sines; /* [tokens + 1][head_size / 2]; the last turns by nothing */
    float *state; /* [tokens][width]: embeddings on entry */
    float *normed; /* [tokens][width]: the kept tokens' final states on return */
    float *qkv, *queries, *attended, *gated, *scores; /* scratch */
    word *rounded;
} Batch;

long panel_size(void) { return PANEL; }
long tile_rows(void) { return ROWS; }

static void normalise(float *out, const float *x, const float *weight, long size, float epsilon) {
    vec squares = {0};
    for (long i = 0; i < size; i += LANES) squares += *(const vec *)(x + i) * *(const vec *)(x + i);
    float scale = 1 / sqrtf(total(squares) / size + epsilon);
    for (long i = 0; i < size; i += LANES)
        *(vec *)(out + i) = *(const vec *)(x + i) * scale * *(const vec *)(weight + i);
}

static void rotate(float *out, const float *x, const float *cosines, const float *sines, long half, float scale) {
    for (long i = 0; i < half; i += LANES) {
        vec a = *(const vec *)(x + i), b = *(const vec *)(x + half + i);
        vec cosine = *(const vec *)(cosines + i), sine = *(const vec *)(sines + i);
        *(vec *)(out + i) = (a * cosine - b * sine) * scale;
        *(vec *)(out + half + i) = (b * cosine + a * sine) * scale;
    }
}

/* Turn the first `count` scores into unscaled weights and the rest into zeros. Returns their sum. */
static float softmax(float *scores, long count, long padded) {
    for (long i = count; i < padded; i++) scores[i] = -INFINITY;
    vec *row = (vec *)scores, peaks = row[0], sums = {0};
    for (long i = 1; i < padded / LANES; i++) peaks = pick(row[i] > peaks, row[i], peaks);
    float peak = peaks[0];
    for (int i = 1; i < LANES; i++) peak = peaks[i] > peak ? peaks[i] : peak;
    for (long i = 0; i < padded / LANES; i++) sums += row[i] = exponential(row[i] - peak);
    return total(sums);
}

/* Attention. Key line d holds dimension d of a block's tokens; value lines are [head_size / PANEL][token]. */

INLINE char *keys_of(const Decoder *m, const Layer *layer, long block, long kv_head) {
    return layer->cache + (block * m->layer_count * m->kv_heads + kv_head) * 2 * m->head_size * LINE;
}

INLINE char *values_of(const Decoder *m, const Layer *layer, long block, long kv_head) {
    return keys_of(m, layer, block, kv_head) + m->head_size * LINE;
}

/* Rotate one token's queries and key for one KV head, and put its key and value in the cache. */
static void remember(const Decoder *m, const Layer *layer, const Batch *b, long token, long kv_head) {
    long size = m->head_size, half = size / 2, group = m->heads / m->kv_heads;
    long turn = layer->rotates ? token : b->tokens;
    const float *cosines = b->cosines + turn * half, *sines = b->sines + turn * half;
    float *row = b->qkv + token * layer->qkv.outputs;
    for (long member = 0; member < group; member++) {
        float *query = row + (kv_head * group + member) * size;
        if (layer->query_norm) normalise(query, query, layer->query_norm, size, m->epsilon);
        float *out = b->queries + ((kv_head * b->tokens + token) * group + member) * size;
        rotate(out, query, cosines, sines, half, m->attention_scale);
    }
    float *key = row + (m->heads + kv_head) * size, *value = key + m->kv_heads * size;
    if (layer->key_norm) normalise(key, key, layer->key_norm, size, m->epsilon);
    rotate(key, key, cosines, sines, half, 1);
    long block = b->blocks[b->tables[token] + b->positions[token] / PANEL], slot = b->positions[token] % PANEL;
    char *keys = keys_of(m, layer, block, kv_head), *values = values_of(m, layer, block, kv_head);
    for (long d = 0; d < size; d++) {
        write_number(CACHE, keys + d * LINE, slot, key[d]);
        write_number(CACHE, values + (d / PANEL * PANEL + slot) * LINE, d % PANEL, value[d]);
    }
}

/* Attention for consecutive queries of one span that share a KV head. */
INLINE void attend_tile(int rows, const Decoder *m, const Layer *layer, const Batch *b, long kv_head, long first) {
    long size = m->head_size, group = m->heads / m->kv_heads;
    const long *table = b->blocks + b->tables[first / group];
    long length = b->positions[(first + rows - 1) / group] + 1, blocks = (length + PANEL - 1) / PANEL;
    long stride = blocks * PANEL;
    const float *queries = b->queries + (kv_head * b->tokens * group + first) * size;
    float *scores = b->scores + omp_get_thread_num() * ROWS * b->longest, totals[ROWS];
    for (long i = 0; i < blocks; i++) {
        vec sums[ROWS][2] = {0};
        accumulate(CACHE, rows, sums, queries, size, keys_of(m, layer, table[i], kv_head), size,
                   keys_of(m, layer, table[MIN(i + 1, blocks - 1)], kv_head), 2 * LINE);
        EACH_ROW(r, rows) {
            ((vec *)(scores + r * stride))[2 * i] = sums[r][0];
            ((vec *)(scores + r * stride))[2 * i + 1] = sums[r][1];
        }
    }
    for (int r = 0; r < rows; r++)
        totals[r] = softmax(scores + r * stride, b->positions[(first + r) / group] + 1, stride);
    for (long d = 0; d < size; d += PANEL) {
        vec sums[ROWS][2] = {0};
        for (long i = 0, skip = d * LINE; i < blocks; i++)
            accumulate(CACHE, rows, sums, scores + i * PANEL, stride, values_of(m, layer, table[i], kv_head) + skip,
                       MIN(PANEL, length - i * PANEL),
                       values_of(m, layer, table[MIN(i + 2, blocks - 1)], kv_head) + skip, LINE);
        EACH_ROW(r, rows) {
            long token = (first + r) / group, head = kv_head * group + (first + r) % group;
            vec *out = (vec *)(b->attended + (token * m->heads + head) * size + d);
            out[0] = sums[r][0] / totals[r];
            out[1] = sums[r][1] / totals[r];
        }
    }
}

static void attend(Worker *w, const Decoder *m, const Layer *layer, const Batch *b) {
    FOR_EVEN_TASKS(w, task, m->kv_heads * b->tokens) remember(m, layer, b, task % b->tokens, task / b->tokens);
    FOR_TASKS(w, task, m->kv_heads * b->tiles, 1) {
        const long *cut = b->tile_starts + task % b->tiles;
        WITH_ROWS(cut[1] - cut[0], attend_tile(R, m, layer, b, task / b->tiles, cut[0]));
    }
}

/* The step */

static void normalise_rows(Worker *w, const Decoder *m, const Batch *b, const float *weight, long rows) {
    FOR_EVEN_TASKS(w, row, rows)
        normalise(b->normed + row * m->width, b->state + row * m->width, weight, m->width, m->epsilon);
}

static void gather_kept(const Batch *b, float *rows, long width) {
    for (long row = 0; row < b->kept; row++)
        memmove(rows + row * width, rows + b->kept_tokens[row] * width, width * sizeof(float));
}

static void run_layers(Worker *w, const Decoder *m, const Batch *b) {
    long rows = b->tokens;
    for (const Layer *layer = m->layers, *last = layer + m->layer_count - 1; layer <= last; layer++) {
        normalise_rows(w, m, b, layer->attention_norm, rows);
        multiply(w, &layer->qkv, b->normed, rows, b->qkv, STORE, b->rounded);
        attend(w, m, layer, b);
        if (layer == last) { /* of this layer, the other tokens needed only their keys and values */
            FOR_TASKS(w, task, 1, 1) {
                gather_kept(b, b->state, m->width);
                gather_kept(b, b->attended, layer->out.inputs);
            }
            rows = b->kept;
        }
        multiply(w, &layer->out, b->attended, rows, b->state, ADD, b->rounded);
        normalise_rows(w, m, b, layer->mlp_norm, rows);
        multiply(w, &layer->gate_up, b->normed, rows, b->gated, GATE, b->rounded);
        multiply(w, &layer->down, b->gated, rows, b->state, ADD, b->rounded);
    }
    normalise_rows(w, m, b, m->final_norm, rows);
}

void forward(const Decoder *m, const Batch *b) {
    Progress progress = {0};
#pragma omp parallel num_threads(m->threads)
    run_layers(&(Worker){&progress, m->threads}, m, b);
}

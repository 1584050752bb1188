/* One step of a Llama-shaped model on a CPU. Built for the machine at start-up; see native.py.
 *
 * Weights, keys and values are all stored as lines of PANEL numbers, so one inner loop, `accumulate`,
 * can do every product. Sums are float32, and each runs in a fixed order. A token's logits are therefore
 * the same to the last bit whatever else is in the batch, however its prompt was cut into spans, and on
 * any number of threads.
 *
 * The build defines WEIGHTS and CACHE, each as one of the formats below.
 */
#include <math.h>
#include <omp.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif
#define PANEL (2 * LANES) /* outputs that are computed together, and tokens in a cache block */
#define ROWS 6            /* inputs that are computed together: 12 sums fill AVX2's 16 registers */
#define BAND 48           /* inputs that stay in the L2 cache while the weights stream past */
#define SPINS 50000       /* some tens of microseconds, after which a waiting thread offers its core */

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
/* Run a statement with the constant R equal to `rows`, so that its sums can live in registers. */
#define ROW_CASE(n, statement) case n: { enum { R = n }; statement; break; }
#define WITH_ROWS(rows, s) \
    switch (rows) { ROW_CASE(1, s) ROW_CASE(2, s) ROW_CASE(3, s) ROW_CASE(4, s) ROW_CASE(5, s) ROW_CASE(6, s) }

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t word __attribute__((may_alias));
typedef enum { INT8 = 1, BFLOAT16 = 2, FLOAT32 = 4 } Format; /* the value is the size in bytes */
typedef enum { STORE, ADD, GATE } Ending;

/* native.py mirrors these four. */
typedef struct {
    const char *lines; /* [outputs / PANEL][inputs] lines */
    const float *scale, *bias; /* for each output, or NULL */
    long inputs, outputs;
} Matrix;

typedef struct {
    Matrix qkv, out, gate_up, down; /* a panel of gate_up is LANES gates, then their LANES ups */
    const float *attention_norm, *mlp_norm, *query_norm, *key_norm; /* the last two may be NULL */
    char *cache; /* [blocks][kv_heads][keys, values][head_size] lines */
} Layer;

typedef struct {
    const Layer *layers;
    const float *final_norm;
    long layer_count, width, heads, kv_heads, head_size, threads;
    float epsilon;
} Decoder;

typedef struct {
    long tokens, tiles, longest, kept;
    const long *positions, *tables; /* for each token: its position, and where in `blocks` its own start */
    const long *blocks;
    const long *tile_starts; /* tiles + 1 cuts of the tokens * group queries of one KV head */
    const long *kept_tokens; /* those whose final state is wanted */
    const float *cosines, *sines; /* [tokens][head_size / 2] */
    float *state; /* [tokens][width]: embeddings on entry */
    float *normed; /* [tokens][width]: the kept tokens' final states on return */
    float *qkv, *queries, *attended, *gated, *scores; /* scratch */
} Batch;

long panel_size(void) { return PANEL; }
long tile_rows(void) { return ROWS; }

/* Sharing work. A step is a few hundred phases. Each ends when its tasks are done, not when every thread
 * has arrived: at OpenMP's barriers, one thread that has lost its core makes a step forty times slower. */

typedef struct {
    _Alignas(64) atomic_long claimed; /* both count the tasks of all phases so far */
    _Alignas(64) atomic_long finished;
} Progress;

typedef struct {
    Progress *progress;
    long threads, phase_start, run_start, next, run_end;
} Worker;

/* This thread's next task among the phase's `count`, claimed `run` at a time; -1 once all are done. */
static long next_task(Worker *w, long count, long run) {
    if (w->next < w->run_end) return w->next++ - w->phase_start;
    if (w->run_end > w->run_start) w->progress->finished += w->run_end - w->run_start;
    long phase_end = w->phase_start + count, start = w->progress->claimed;
    while (start < phase_end) {
        long end = MIN(start + run, phase_end);
        if (atomic_compare_exchange_weak(&w->progress->claimed, &start, end)) {
            w->run_start = start, w->next = start + 1, w->run_end = end;
            return start - w->phase_start;
        }
    }
    for (long spins = 0; w->progress->finished < phase_end; spins++)
        if (spins > SPINS) sched_yield();
    w->run_start = w->run_end, w->phase_start = phase_end;
    return -1;
}

/* Long runs keep the prefetching unbroken; short ones let a faster thread take more. */
INLINE long usual_run(const Worker *w, long count) { return MIN((count - 1) / (2 * w->threads) + 1, 48); }

#define FOR_TASKS(w, task, count, run) \
    for (long task, count_ = count, run_ = run; (task = next_task(w, count_, run_)) >= 0;)
#define FOR_EVEN_TASKS(w, task, count) FOR_TASKS(w, task, count, usual_run(w, count))

/* Lines. In bfloat16, numbers i and LANES + i share a 32-bit word: a shift and a mask widen them. */

INLINE vec widen_bytes(const int8_t *bytes) {
    /* GCC 12 does not find these instructions by itself, and its own way is six times slower. */
#if LANES == 16 && defined(__AVX512F__)
    ivec words = (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)bytes));
#elif LANES == 8 && defined(__AVX2__)
    ivec words = (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)bytes));
#else
    ivec words;
    for (int i = 0; i < LANES; i++) words[i] = bytes[i];
#endif
    return __builtin_convertvector(words, vec);
}

INLINE void read_line(Format format, const char *line, vec *low, vec *high) {
    if (format == FLOAT32) {
        *low = ((const vec *)line)[0];
        *high = ((const vec *)line)[1];
    } else if (format == BFLOAT16) {
        ivec words = *(const ivec *)line;
        *low = (vec)(words << 16);
        *high = (vec)(words & ~0xffff);
    } else {
        *low = widen_bytes((const int8_t *)line);
        *high = widen_bytes((const int8_t *)line + LANES);
    }
}

INLINE void write_cached(char *line, long index, float value) {
    if (CACHE == FLOAT32) {
        ((float *)line)[index] = value;
    } else {
        uint32_t bits;
        memcpy(&bits, &value, sizeof bits);
        uint16_t nearest = isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        ((uint16_t *)line)[index % LANES * 2 + index / LANES] = nearest;
    }
}

/* sums[r] += x[r][k] * lines[k] for each k below depth, while the memory at `ahead` is fetched. */
INLINE void accumulate(Format format, int rows, vec sums[ROWS][2], const float *x, long stride,
                       const char *lines, long depth, const char *ahead, long ahead_step) {
    for (long k = 0; k < depth; k++) {
        vec low, high;
        read_line(format, lines + k * PANEL * format, &low, &high);
        __builtin_prefetch(ahead + k * ahead_step, 0, 2);
#pragma GCC unroll 6
        for (int r = 0; r < rows; r++) {
            sums[r][0] += low * x[r * stride + k];
            sums[r][1] += high * x[r * stride + k];
        }
    }
}

/* Pairs. Where the CPU multiplies bfloat16 itself, one instruction does two steps of that loop. A 32-bit
 * word then holds two neighbouring inputs, or one output's weights for them. */

#if LANES == 16 && defined(__AVX512BF16__)
#define PAIRED (WEIGHTS == BFLOAT16)
INLINE vec narrowed(vec low, vec high) { return (vec)_mm512_cvtne2ps_pbh(high, low); }
INLINE vec add_products(vec sums, vec a, vec b) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); }
#else
#define PAIRED 0
INLINE vec narrowed(vec low, vec high) { __builtin_unreachable(); }
INLINE vec add_products(vec sums, vec a, vec b) { __builtin_unreachable(); }
#endif

long is_paired(void) { return PAIRED; }

/* Round a row of inputs to pairs, which take the place of its first half. */
static void pair_up(float *x, long size) {
    for (long i = 0; i < size / PANEL; i++) ((vec *)x)[i] = narrowed(((vec *)x)[2 * i], ((vec *)x)[2 * i + 1]);
}

INLINE void accumulate_pairs(int rows, vec sums[ROWS][2], const float *x, long stride, const char *lines,
                             long depth, const char *ahead, long ahead_step) {
    for (long k = 0; k < depth / 2; k++) {
        vec low = ((const vec *)lines)[2 * k], high = ((const vec *)lines)[2 * k + 1];
        __builtin_prefetch(ahead + 2 * k * ahead_step, 0, 2);
        __builtin_prefetch(ahead + (2 * k + 1) * ahead_step, 0, 2);
#pragma GCC unroll 6
        for (int r = 0; r < rows; r++) {
            vec pair = (vec)((ivec){0} + ((const word *)x)[r * stride + k]);
            sums[r][0] = add_products(sums[r][0], low, pair);
            sums[r][1] = add_products(sums[r][1], high, pair);
        }
    }
}

/* Element-wise work */

INLINE vec pick(ivec where, vec yes, vec no) { return (vec)((where & (ivec)yes) | (~where & (ivec)no)); }
INLINE vec all(float value) { return (vec){0} + value; }

INLINE float total(vec v) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

/* e^x as 2^n * e^r with |r| <= ln(2) / 2, good to about one part in five million; 0 below e^-60. */
INLINE vec exponential(vec x) {
    ivec vanishes = x < -60.0f; /* products of anything smaller could be subnormal, and those are slow */
    x = pick(x > 60.0f, all(60.0f), pick(vanishes, all(0), x));
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vec series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return pick(vanishes, all(0), series * (vec)(((ivec)shifted + 127) << 23));
}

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

/* Products with weights. They may overwrite their inputs. */

INLINE void multiply_tile(int rows, const Matrix *m, long panel, const float *x, float *y, long y_stride,
                          Ending ending, const char *ahead, long ahead_step) {
    vec sums[ROWS][2] = {0};
    const char *lines = m->lines + panel * m->inputs * PANEL * WEIGHTS;
    if (PAIRED)
        accumulate_pairs(rows, sums, x, m->inputs, lines, m->inputs, ahead, ahead_step);
    else
        accumulate(WEIGHTS, rows, sums, x, m->inputs, lines, m->inputs, ahead, ahead_step);
#pragma GCC unroll 6
    for (int r = 0; r < rows; r++) {
        vec low = sums[r][0], high = sums[r][1], *out = (vec *)(y + r * y_stride);
        if (WEIGHTS == INT8) {
            low *= ((const vec *)m->scale)[2 * panel];
            high *= ((const vec *)m->scale)[2 * panel + 1];
        }
        if (m->bias) {
            low += ((const vec *)m->bias)[2 * panel];
            high += ((const vec *)m->bias)[2 * panel + 1];
        }
        if (ending == GATE) {
            out[0] = low / (1 + exponential(-low)) * high;
        } else if (ending == ADD) {
            out[0] += low;
            out[1] += high;
        } else {
            out[0] = low;
            out[1] = high;
        }
    }
}

/* One panel for some rows. Each tile fetches its share of the next panel, so memory never idles. */
static __attribute__((noinline)) void multiply_panel(const Matrix *m, long panel, const float *x, long rows,
                                                     float *y, long y_stride, Ending ending) {
    long tiles = (rows + ROWS - 1) / ROWS, step = (PANEL * WEIGHTS + tiles - 1) / tiles;
    const char *next = m->lines + (panel + 1) * m->inputs * PANEL * WEIGHTS;
    for (long tile = 0; tile < tiles; tile++) {
        long row = rows * tile / tiles;
        WITH_ROWS(rows * (tile + 1) / tiles - row,
                  multiply_tile(R, m, panel, x + row * m->inputs, y + row * y_stride, y_stride, ending,
                                next + tile * step * m->inputs, step));
    }
}

static void multiply(Worker *w, const Matrix *m, float *x, long rows, float *y, Ending ending) {
    long panels = m->outputs / PANEL, written = ending == GATE ? LANES : PANEL;
    if (PAIRED) FOR_EVEN_TASKS(w, row, rows) pair_up(x + row * m->inputs, m->inputs);
    FOR_EVEN_TASKS(w, task, (rows + BAND - 1) / BAND * panels) {
        long row = task / panels * BAND, panel = task % panels;
        multiply_panel(m, panel, x + row * m->inputs, MIN(BAND, rows - row), y + (row * panels + panel) * written,
                       panels * written, ending);
    }
}

/* Attention. Key line d holds dimension d of a block's tokens; value lines are [head_size / PANEL][token]. */

INLINE char *keys_of(const Decoder *m, const Layer *layer, long block, long kv_head) {
    return layer->cache + (block * m->kv_heads + kv_head) * 2 * m->head_size * PANEL * CACHE;
}

INLINE char *values_of(const Decoder *m, const Layer *layer, long block, long kv_head) {
    return keys_of(m, layer, block, kv_head) + m->head_size * PANEL * CACHE;
}

/* Rotate one token's queries and key for one KV head, and put its key and value in the cache. */
static void remember(const Decoder *m, const Layer *layer, const Batch *b, long token, long kv_head) {
    long size = m->head_size, half = size / 2, group = m->heads / m->kv_heads;
    const float *cosines = b->cosines + token * half, *sines = b->sines + token * half;
    float *row = b->qkv + token * layer->qkv.outputs;
    for (long member = 0; member < group; member++) {
        float *query = row + (kv_head * group + member) * size;
        if (layer->query_norm) normalise(query, query, layer->query_norm, size, m->epsilon);
        float *out = b->queries + ((kv_head * b->tokens + token) * group + member) * size;
        rotate(out, query, cosines, sines, half, 1 / sqrtf(size));
    }
    float *key = row + (m->heads + kv_head) * size, *value = key + m->kv_heads * size;
    if (layer->key_norm) normalise(key, key, layer->key_norm, size, m->epsilon);
    rotate(key, key, cosines, sines, half, 1);
    long block = b->blocks[b->tables[token] + b->positions[token] / PANEL], slot = b->positions[token] % PANEL;
    char *keys = keys_of(m, layer, block, kv_head), *values = values_of(m, layer, block, kv_head);
    for (long d = 0; d < size; d++) {
        write_cached(keys + d * PANEL * CACHE, slot, key[d]);
        write_cached(values + (d / PANEL * PANEL + slot) * PANEL * CACHE, d % PANEL, value[d]);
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
                   keys_of(m, layer, table[MIN(i + 1, blocks - 1)], kv_head), 2 * PANEL * CACHE);
#pragma GCC unroll 6
        for (int r = 0; r < rows; r++) {
            ((vec *)(scores + r * stride))[2 * i] = sums[r][0];
            ((vec *)(scores + r * stride))[2 * i + 1] = sums[r][1];
        }
    }
    for (int r = 0; r < rows; r++)
        totals[r] = softmax(scores + r * stride, b->positions[(first + r) / group] + 1, stride);
    for (long d = 0; d < size; d += PANEL) {
        vec sums[ROWS][2] = {0};
        for (long i = 0, skip = d * PANEL * CACHE; i < blocks; i++)
            accumulate(CACHE, rows, sums, scores + i * PANEL, stride, values_of(m, layer, table[i], kv_head) + skip,
                       MIN(PANEL, length - i * PANEL),
                       values_of(m, layer, table[MIN(i + 2, blocks - 1)], kv_head) + skip, PANEL * CACHE);
#pragma GCC unroll 6
        for (int r = 0; r < rows; r++) {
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
        multiply(w, &layer->qkv, b->normed, rows, b->qkv, STORE);
        attend(w, m, layer, b);
        if (layer == last) { /* of this layer, the other tokens needed only their keys and values */
            FOR_TASKS(w, task, 1, 1) {
                gather_kept(b, b->state, m->width);
                gather_kept(b, b->attended, layer->out.inputs);
            }
            rows = b->kept;
        }
        multiply(w, &layer->out, b->attended, rows, b->state, ADD);
        normalise_rows(w, m, b, layer->mlp_norm, rows);
        multiply(w, &layer->gate_up, b->normed, rows, b->gated, GATE);
        multiply(w, &layer->down, b->gated, rows, b->state, ADD);
    }
    normalise_rows(w, m, b, m->final_norm, rows);
}

void forward(const Decoder *m, const Batch *b) {
    Progress progress = {0};
#pragma omp parallel num_threads(m->threads)
    run_layers(&(Worker){&progress, m->threads}, m, b);
}

void project(const Decoder *m, const Matrix *head, float *states, long rows, float *logits) {
    Progress progress = {0};
#pragma omp parallel num_threads(m->threads) if (rows)
    multiply(&(Worker){&progress, m->threads}, head, states, rows, logits, STORE);
}

/* The logits of one state, for the listed panels only: too little work to wake other threads for. */
void project_panels(const Matrix *head, float *state, const long *panels, long count, float *logits) {
    if (PAIRED) pair_up(state, head->inputs);
    for (long i = 0; i < count; i++) {
        const char *next = head->lines + panels[MIN(i + 1, count - 1)] * head->inputs * PANEL * WEIGHTS;
        multiply_tile(1, head, panels[i], state, logits + i * PANEL, 0, STORE, next, PANEL * WEIGHTS);
    }
}

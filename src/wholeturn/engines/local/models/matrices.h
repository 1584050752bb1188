/* Matrices of weights: how they are stored, packed and multiplied.
 *
 * A matrix is cut into panels of PANEL outputs, and a panel is a run of lines in the order of use.
 * In the integer formats a panel is a run of groups: a line of scales, then the weights of some inputs.
 * Inputs are rounded in the same groups, and a CPU multiplies integers two or three times as fast as floats.
 *
 *   format   inputs in a group   a weight   an input
 *   INT16    64                  13.5 bits  13.5 bits   finer than bfloat16, which has 8
 *   INT8     64                  8 bits     16 bits
 *   BYTES    64                  8 bits     8 bits      only with VNNI, which multiplies bytes twice as fast
 *   INT4     32                  4 bits     8 bits
 */

#define BAND 96 /* inputs that stay in the L2 cache while the weights stream past */
#define INT16_LIMIT 5792 /* 64 products of two such numbers fit 32 bits */

/* kernels.py mirrors these two. FLOAT16 is only ever packed from. */
typedef enum { FLOAT32, BFLOAT16, FLOAT16, INT16, INT8, BYTES, INT4 } Format;
typedef struct {
    char *lines;
    const float *bias; /* for each output, or NULL */
    long inputs, outputs, format;
    float gain; /* multiplies the result */
} Matrix;

typedef enum { STORE, ADD, GATE } Ending;

#define FORMAT_CASE(f, statement) case f: { const Format F = f; statement; break; }
#define WITH_FORMAT(format, s) \
    switch (format) { FORMAT_CASE(FLOAT32, s) FORMAT_CASE(SIXTEEN_BITS, s) FORMAT_CASE(INT8, s) \
                      BYTES_CASE(s) FORMAT_CASE(INT4, s) }
#ifdef X86
#define SIXTEEN_BITS INT16
#else
#define SIXTEEN_BITS BFLOAT16
#endif
#ifdef VNNI
#define EIGHT_BITS BYTES
#define BYTES_CASE(s) FORMAT_CASE(BYTES, s)
#else
#define EIGHT_BITS INT8
#define BYTES_CASE(s)
#endif

INLINE long line_bytes(Format f) { return PANEL * (f == FLOAT32 ? 4 : 2); }
INLINE long group_inputs(Format f) { return f == INT4 ? 32 : 64; }
INLINE long groups_in(Format f, long inputs) { return (inputs - 1) / group_inputs(f) + 1; }
INLINE long group_bytes(Format f) { return line_bytes(BFLOAT16) + PANEL * (f == INT16 ? 128 : f == INT4 ? 16 : 64); }
/* Products of bytes take unsigned weights, which are stored too high by this much. 0: inputs have 16 bits. */
INLINE int weight_offset(Format f) { return f == INT4 ? 8 : f == BYTES ? 128 : 0; }
/* A group of one row of rounded inputs is its numbers, then its scale, then where its sums of bytes start. */
INLINE long input_words(Format f) { return group_inputs(f) / (weight_offset(f) ? 4 : 2); }
INLINE long record_words(Format f) { return input_words(f) + 2; }

long sixteen_bits(void) { return SIXTEEN_BITS; }
long eight_bits(void) { return EIGHT_BITS; }

long panel_bytes(long format, long inputs) {
    return format < INT16 ? inputs * line_bytes(format) : groups_in(format, inputs) * group_bytes(format);
}

/* Enough room for these inputs once they are rounded, in any format. */
long rounded_words(long rows, long inputs) { return (rows + ROWS) * groups_in(INT16, inputs) * record_words(INT16); }

/* Lines of floats. In bfloat16, numbers i and LANES + i share a 32-bit word: a shift and a mask widen them. */

INLINE void read_line(Format format, const char *line, vec *low, vec *high) {
    if (format == FLOAT32) {
        *low = ((const vec *)line)[0];
        *high = ((const vec *)line)[1];
    } else {
        ivec words = *(const ivec *)line;
        *low = (vec)(words << 16);
        *high = (vec)(words & ~0xffff);
    }
}

INLINE void write_number(Format format, char *line, long index, float value) {
    if (format == FLOAT32) {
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
        read_line(format, lines + k * line_bytes(format), &low, &high);
        __builtin_prefetch(ahead + k * ahead_step, 0, 2);
        EACH_ROW(r, rows) {
            sums[r][0] += low * x[r * stride + k];
            sums[r][1] += high * x[r * stride + k];
        }
    }
}

/* Packing */

INLINE float read_number(Format format, const char *row, long index) {
    union { uint32_t bits; float value; } number;
    uint16_t half;
    if (format == FLOAT32) return memcpy(&number, row + 4 * index, 4), number.value;
    memcpy(&half, row + 2 * index, 2);
    if (format == BFLOAT16) return number.bits = (uint32_t)half << 16, number.value;
    number.bits = (uint32_t)(half & 0x8000) << 16 | (half & 0x7fff) << 13;
    return number.value * 0x1p112f;
}

INLINE vec as_bfloat16(vec v) { return (vec)(((ivec)v + 0xffff) & ~0xffff); } /* away from zero */
INLINE vec reciprocal(vec v) { return pick(((ivec)v & 0x7f800000) == 0, all(0), 1 / v); }

INLINE ivec four_bits(vec v) { return nearest(pick(v > 7.0f, all(7), pick(v < -8.0f, all(-8), v))); }

/* Of a few scales that put the extreme weight near -8, the one that loses least, refitted by least squares. */
static vec four_bit_scale(vec (*weights)[2], int half, vec peak) {
    vec extreme = peak, best = peak, best_fit = {0};
    for (int k = 0; k < 32; k++) extreme = pick(weights[k][half] == -peak, -peak, extreme);
    for (float level = 7.25f; level < 9; level += 0.75f) {
        vec inverse = -level * reciprocal(extreme), products = {0}, squares = {0};
        for (int k = 0; k < 32; k++) {
            vec rounded = floats(four_bits(weights[k][half] * inverse));
            products += rounded * weights[k][half];
            squares += rounded * rounded;
        }
        vec scale = products * reciprocal(squares), fit = scale * products;
        best = pick(fit > best_fit, scale, best);
        best_fit = pick(fit > best_fit, fit, best_fit);
    }
    return best;
}

INLINE void pack_group(Format format, vec (*weights)[2], char *group) {
    ivec *lines = (ivec *)group + 1;
    memset(group, 0, group_bytes(format));
    for (int half = 0; half < 2; half++) {
        vec peak = {0};
        for (int k = 0; k < group_inputs(format); k++) peak = larger_magnitude(peak, weights[k][half]);
        vec scale = peak / (float)(format == INT16 ? INT16_LIMIT : 127);
        if (format == INT4) scale = four_bit_scale(weights, half, peak);
        scale = as_bfloat16(scale);
        if (half) lines[-1] |= (ivec)scale;
        else lines[-1] |= (ivec)scale >> 16 & 0xffff;
        vec inverse = reciprocal(scale);
#pragma GCC unroll 4
        for (int k = 0; k < group_inputs(format); k++) {
            vec level = weights[k][half] * inverse;
            if (format == INT16) lines[k / 2 * 2 + half] |= (nearest(level) & 0xffff) << k % 2 * 16;
            else if (format == BYTES) lines[k / 4 * 2 + half] |= (nearest(level) + 128) << k % 4 * 8;
            else if (format == INT8) lines[k / 2] |= (nearest(level) & 0xff) << (k % 2 * 16 + half * 8);
            else lines[k / 4] |= (four_bits(level) + 8) << (k % 4 * 8 + half * 4);
        }
    }
}

/* Read 2 * LANES bfloat16 weights from each row of a panel, a vector at a time. */
INLINE void read_block(const char *const *rows, long first, vec (*weights)[2]) {
    for (int half = 0; half < 2; half++) {
        ivec pairs[LANES];
        for (int i = 0; i < LANES; i++) memcpy(pairs + i, rows[half * LANES + i] + 2 * first, sizeof *pairs);
        transpose(pairs);
        for (int k = 0; k < LANES; k++) {
            weights[2 * k][half] = (vec)(pairs[k] << 16);
            weights[2 * k + 1][half] = (vec)(pairs[k] & ~0xffff);
        }
    }
}

INLINE void pack_panel(const Matrix *m, long panel, const char *const *rows, Format source) {
    char *lines = m->lines + panel * panel_bytes(m->format, m->inputs);
    for (long first = 0, size = group_inputs(m->format); first < m->inputs; first += size) {
        vec weights[64][2];
        long count = MIN(size, m->inputs - first);
        memset(weights + count, 0, (size - count) * sizeof *weights);
        long read = 0;
        for (; source == BFLOAT16 && read + PANEL <= count; read += PANEL) read_block(rows, first + read, weights + read);
        for (long i = 0; i < PANEL; i++)
            for (long k = read; k < count; k++) ((float *)weights)[k * PANEL + i] = read_number(source, rows[i], first + k);
        if (m->format >= INT16)
            WITH_FORMAT(m->format, pack_group(F, weights, lines + first / size * group_bytes(F)))
        else if (m->format == FLOAT32)
            memcpy(lines + first * sizeof *weights, weights, count * sizeof *weights);
        else
            for (long i = 0; i < count * PANEL; i++)
                write_number(BFLOAT16, lines + (first + i / PANEL) * line_bytes(BFLOAT16), i % PANEL, ((float *)weights)[i]);
    }
}

/* Fill the panels from `first` to `end`. `rows` says where the weights of each output are. */
void pack(const Matrix *m, const char *const *rows, long source, long first, long end, long threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic, 4)
    for (long panel = first; panel < end; panel++) {
        if (source == FLOAT32) pack_panel(m, panel, rows + panel * PANEL, FLOAT32);
        else if (source == FLOAT16) pack_panel(m, panel, rows + panel * PANEL, FLOAT16);
        else pack_panel(m, panel, rows + panel * PANEL, BFLOAT16);
    }
}

/* Products. Rounded inputs are kept as [rows / ROWS][groups][ROWS] records. */

INLINE void round_row(Format format, const float *x, long inputs, word *records) {
    const long size = group_inputs(format);
    const float limit = weight_offset(format) ? 127 : format == INT8 ? 32767 : INT16_LIMIT;
    for (long first = 0; first < inputs; first += size, records += ROWS * record_words(format)) {
        float padded[64];
        const vec *values = (const vec *)(x + first);
        if (first + size > inputs) values = memcpy(memset(padded, 0, sizeof padded), values, 4 * (inputs - first));
        vec peaks = {0};
        for (int i = 0; i < size / LANES; i++) peaks = larger_magnitude(peaks, values[i]);
        int32_t peak = 0, levels[64];
        for (int i = 0; i < LANES; i++) peak = ((ivec)peaks)[i] > peak ? ((ivec)peaks)[i] : peak;
        vec scale = (vec)spread(peak) / limit, inverse = reciprocal(scale);
        for (int i = 0; i < size / LANES; i++) ((ivec *)levels)[i] = nearest(values[i] * inverse);
        if (weight_offset(format)) {
            int8_t bytes[64];
            int32_t sum = 0;
            for (int k = 0; k < size; k++) bytes[k] = levels[k], sum += levels[k];
            memcpy(records, bytes, size);
            records[input_words(format) + 1] = byte_sum_of(-weight_offset(format) * sum);
        } else {
            int16_t shorts[64];
            for (int k = 0; k < size; k++) shorts[k] = levels[k];
            memcpy(records, shorts, sizeof shorts);
        }
        records[input_words(format)] = ((ivec)scale)[0];
    }
}

INLINE void accumulate_group(Format format, int rows, vec sums[ROWS][2], const word *records, const char *group,
                             const char *ahead, long ahead_step) {
    const long words = input_words(format), stride = record_words(format);
    const ivec *lines = (const ivec *)group + 1;
    const int bytes = weight_offset(format), two_lines = format == INT16 || format == BYTES;
    ivec exact[ROWS][2];
    EACH_ROW(r, rows) exact[r][0] = exact[r][1] = spread(bytes ? records[r * stride + words + 1] : 0);
#pragma GCC unroll 8
    for (long k = 0; k < words; k++) {
        ivec low, high;
        if (two_lines) low = lines[2 * k], high = lines[2 * k + 1];
        else if (format == INT8) low = (ivec)((svec)lines[k] << 8 >> 8), high = (ivec)((svec)lines[k] >> 8);
        else low = lines[k] & 0x0f0f0f0f, high = lines[k] >> 4 & 0x0f0f0f0f;
        /* One fetch for each cache line that is read. */
        const long read_bytes = sizeof(ivec) * (two_lines ? 2 : 1);
        if (k * read_bytes % 64 == 0) __builtin_prefetch(ahead + k * ahead_step, 0, 2);
        if (read_bytes > 64) __builtin_prefetch(ahead + k * ahead_step + ahead_step / 2, 0, 2);
        EACH_ROW(r, rows) {
            ivec x = spread(records[r * stride + k]);
            exact[r][0] = (bytes ? add_byte_products : add_short_products)(exact[r][0], low, x);
            exact[r][1] = (bytes ? add_byte_products : add_short_products)(exact[r][1], high, x);
        }
    }
    vec scales[2];
    read_line(BFLOAT16, group, scales, scales + 1);
    EACH_ROW(r, rows) {
        vec scale = (vec)spread(records[r * stride + words]);
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
            ivec whole = bytes ? whole_byte_sums(exact[r][half]) : exact[r][half];
            sums[r][half] += floats(whole) * (scales[half] * scale);
        }
    }
}

/* `x` is floats, or a tile of records. One in `tiles` of the memory at `ahead` is fetched meanwhile. */
INLINE void multiply_tile(Format format, int rows, const Matrix *m, long panel, const void *x, vec sums[ROWS][2],
                          const char *ahead, long tiles) {
    const char *lines = m->lines + panel * panel_bytes(format, m->inputs);
    vec local[ROWS][2] = {0};
    if (format < INT16) {
        accumulate(format, rows, local, x, m->inputs, lines, m->inputs, ahead, (line_bytes(format) - 1) / tiles + 1);
    } else {
        long share = (group_bytes(format) - 1) / tiles + 1;
        for (long g = 0, groups = groups_in(format, m->inputs); g < groups; g++)
            accumulate_group(format, rows, local, (const word *)x + g * ROWS * record_words(format),
                             lines + g * group_bytes(format), ahead + g * share, share / input_words(format));
    }
    EACH_ROW(r, rows) sums[r][0] = local[r][0], sums[r][1] = local[r][1];
}

INLINE long tile_words(const Matrix *m) {
    return ROWS * (m->format < INT16 ? m->inputs : groups_in(m->format, m->inputs) * record_words(m->format));
}

/* One panel for some rows. Each tile fetches its share of the next panel, so memory never idles. */
static __attribute__((noinline)) void multiply_panel(const Matrix *m, long panel, long next_panel, const word *x,
                                                     long rows, float *y, long y_stride, Ending ending) {
    long tiles = (rows + ROWS - 1) / ROWS, bytes = panel_bytes(m->format, m->inputs);
    for (long tile = 0; tile < tiles; tile++, x += tile_words(m)) {
        vec sums[ROWS][2];
        long count = MIN(ROWS, rows - tile * ROWS);
        const char *ahead = m->lines + next_panel * bytes + tile * bytes / tiles;
        WITH_FORMAT(m->format, WITH_ROWS(count, multiply_tile(F, R, m, panel, x, sums, ahead, tiles)));
        for (long r = 0; r < count; r++, y += y_stride) {
            vec low = sums[r][0], high = sums[r][1], *out = (vec *)y;
            if (m->bias) {
                low += ((const vec *)m->bias)[2 * panel];
                high += ((const vec *)m->bias)[2 * panel + 1];
            }
            if (ending == GATE) {
                out[0] = low / (1 + exponential(-low)) * high;
            } else {
                out[0] = low * m->gain + (ending == ADD ? out[0] : all(0));
                out[1] = high * m->gain + (ending == ADD ? out[1] : all(0));
            }
        }
    }
}

/* The inputs as the matrix takes them: themselves, or rounded into `scratch`. */
static const word *prepared(Worker *w, const Matrix *m, const float *x, long rows, word *scratch) {
    if (m->format < INT16) return (const word *)x;
    FOR_EVEN_TASKS(w, row, rows) {
        word *records = scratch + row / ROWS * tile_words(m) + row % ROWS * record_words(m->format);
        WITH_FORMAT(m->format, round_row(F, x + row * m->inputs, m->inputs, records));
    }
    return scratch;
}

static void multiply(Worker *w, const Matrix *m, const float *x, long rows, float *y, Ending ending, word *scratch) {
    long panels = m->outputs / PANEL, written = ending == GATE ? LANES : PANEL;
    const word *inputs = prepared(w, m, x, rows, scratch);
    FOR_EVEN_TASKS(w, task, (rows + BAND - 1) / BAND * panels) {
        long row = task / panels * BAND, panel = task % panels;
        multiply_panel(m, panel, panel + 1, inputs + row / ROWS * tile_words(m), MIN(BAND, rows - row),
                       y + (row * panels + panel) * written, panels * written, ending);
    }
}

void project(const Matrix *m, const float *x, long rows, float *y, word *scratch, long threads) {
    Progress progress = {0};
#pragma omp parallel num_threads(threads) if (rows)
    multiply(&(Worker){&progress, threads}, m, x, rows, y, STORE, scratch);
}

/* The listed panels only, end to end: too little work to wake other threads for. */
void project_panels(const Matrix *m, const float *x, long rows, float *y, word *scratch, const long *panels, long count) {
    const word *inputs = prepared(&(Worker){&(Progress){0}, 1}, m, x, rows, scratch);
    for (long i = 0; i < count; i++)
        multiply_panel(m, panels[i], panels[MIN(i + 1, count - 1)], inputs, rows, y + i * PANEL, count * PANEL, STORE);
}

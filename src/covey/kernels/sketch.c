/* The rotated count sketch of `sketch.py`, which holds the torch twin that gives the same bits. */
#include "loops.h"

enum { WORD = 32, STRETCH = 4096 };

typedef struct {
    int64_t rotation, first_seed, second_seed;
} Draw;

typedef struct {
    float *vector, *table;
    const Draw *draws; /* one for each piece and row */
    Py_ssize_t size, rows, columns;
} Sketch;

typedef union {
    float value;
    uint32_t bits;
} Float;

INLINE Py_ssize_t least(Py_ssize_t a, Py_ssize_t b) { return a < b ? a : b; }

INLINE uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x21f0aaadu;
    x = (x ^ x >> 15) * 0x735a2d97u;
    return x ^ x >> 15;
}

/* Each word holds the signs of 32 neighbouring places of a piece, the first in its highest bit. */
INLINE void hash_words(Draw draw, Py_ssize_t start, Py_ssize_t count, uint32_t *restrict words) {
    uint32_t first = start / WORD, one = draw.first_seed, other = draw.second_seed;
    for (int word = 0; word < (count + WORD - 1) / WORD; word++) words[word] = mix(mix((first + word) ^ one) ^ other);
}

INLINE float with_sign(float value, uint32_t word, uint32_t place) {
    Float number = {value};
    number.bits ^= word << place & 0x80000000u;
    return number.value;
}

/* A stretch of the vector stays in the cache while all rows take it, and every access is sequential. */
FOR_EACH_CPU static void add_to_table(Sketch task) {
    uint32_t words[STRETCH / WORD];
    for (Py_ssize_t piece = 0; piece * task.columns < task.size; piece++) {
        Py_ssize_t length = least(task.columns, task.size - piece * task.columns);
        for (Py_ssize_t start = 0; start < length; start += STRETCH) {
            Py_ssize_t count = least(STRETCH, length - start);
            for (Py_ssize_t row = 0; row < task.rows; row++) {
                Draw draw = task.draws[piece * task.rows + row];
                const float *restrict values = task.vector + piece * task.columns + start;
                float *restrict cells = task.table + row * task.columns;
                Py_ssize_t cell = (start + draw.rotation) % task.columns;
                hash_words(draw, start, count, words);
                for (Py_ssize_t at = 0; at < count; at += WORD) {
                    uint32_t word = words[at / WORD];
                    if (at + WORD <= count && cell + WORD < task.columns) {
#pragma GCC unroll 1
                        for (int place = 0; place < WORD; place++)
                            cells[cell + place] += with_sign(values[at + place], word, place);
                        cell += WORD;
                        continue;
                    }
                    for (int place = 0; place < least(WORD, count - at); place++) {
                        cells[cell] += with_sign(values[at + place], word, place);
                        cell = cell + 1 < task.columns ? cell + 1 : 0;
                    }
                }
            }
        }
    }
}

INLINE void read_cells(Sketch task, Draw draw, Py_ssize_t row, Py_ssize_t start, float *restrict lanes) {
    const float *restrict cells = task.table + row * task.columns;
    Py_ssize_t cell = start + draw.rotation - (start + draw.rotation < task.columns ? 0 : task.columns);
    uint32_t words[LANES / WORD];
    hash_words(draw, start, LANES, words);
    if (cell + LANES > task.columns) {
        EACH_LANE lanes[lane] = with_sign(cells[(cell + lane) % task.columns], words[lane / WORD], lane % WORD);
        return;
    }
    for (int at = 0; at < LANES; at += WORD)
#pragma GCC unroll 1
        for (int place = 0; place < WORD; place++) lanes[at + place] = with_sign(cells[cell + at + place], words[at / WORD], place);
}

FOR_EACH_CPU static void take_medians(Sketch task, const int32_t *network, Py_ssize_t comparators, Lanes *tile) {
    Py_ssize_t kept = 2 - task.rows % 2;
    for (Py_ssize_t piece = 0; piece * task.columns < task.size; piece++) {
        Py_ssize_t length = least(task.columns, task.size - piece * task.columns);
        for (Py_ssize_t start = 0; start < length; start += LANES) {
            for (Py_ssize_t row = 0; row < task.rows; row++)
                read_cells(task, task.draws[piece * task.rows + row], row, start, tile[row]);
            sort_lanes(tile, network, comparators);
            Lanes sum = {0};
            add_middle(tile, task.rows, kept, sum);
            EACH_LANE sum[lane] *= kept == 1 ? 1.0f : 0.5f;
            memcpy(task.vector + piece * task.columns + start, sum, sizeof(float) * least(LANES, length - start));
        }
    }
}

static Sketch described(Py_buffer vector, Py_buffer table, Py_buffer draws, Py_ssize_t rows) {
    return (Sketch){vector.buf, table.buf, draws.buf, vector.len / sizeof(float), rows, table.len / sizeof(float) / rows};
}

PyObject *sketch(PyObject *module, PyObject *arguments) {
    Py_buffer vector, table, draws;
    Py_ssize_t rows;
    if (!PyArg_ParseTuple(arguments, "y*w*y*n", &vector, &table, &draws, &rows)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    add_to_table(described(vector, table, draws, rows));
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&vector), PyBuffer_Release(&table), PyBuffer_Release(&draws);
    Py_RETURN_NONE;
}

PyObject *estimate(PyObject *module, PyObject *arguments) {
    Py_buffer vector, table, draws, network;
    Py_ssize_t rows;
    if (!PyArg_ParseTuple(arguments, "w*y*y*ny*", &vector, &table, &draws, &rows, &network)) return NULL;
    Lanes *tile = aligned_alloc(LINE_BYTES, rows * sizeof(Lanes));
    if (tile) {
        Py_BEGIN_ALLOW_THREADS
        take_medians(described(vector, table, draws, rows), network.buf, network.len / (2 * sizeof(int32_t)), tile);
        Py_END_ALLOW_THREADS
    }
    PyObject *result = tile ? Py_NewRef(Py_None) : PyErr_NoMemory();
    free(tile);
    PyBuffer_Release(&vector), PyBuffer_Release(&table), PyBuffer_Release(&draws), PyBuffer_Release(&network);
    return result;
}

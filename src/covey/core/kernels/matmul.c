/* Matrix products with AVX-512, of operands in any layout. See products.py.

The right operand is copied a panel at a time into the cache, and the rows of the left one pass by it. Each value of the
result is summed in the same order, whatever the other rows and the number of threads. */
#include "loops.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f")))

/* A tile's 24 sums and its operands fill the 32 registers. */
enum { FLOATS = 16, ROWS = 6, VECTORS = 4, DEPTH = 512, AHEAD = 12 };

typedef struct {
    Py_ssize_t address, per_client, per_row, per_column;
} Matrix;

typedef struct {
    Matrix left, right;
    Py_ssize_t out, rows, depth, columns, panels;
    float scale;
    int adds;
} Task;

INLINE const float *at(const Matrix *matrix, Py_ssize_t client, Py_ssize_t row, Py_ssize_t column) {
    return (const float *)matrix->address + client * matrix->per_client + row * matrix->per_row + column * matrix->per_column;
}

INLINE __mmask16 leading(Py_ssize_t count) { return count >= FLOATS ? 0xffff : (1 << count) - 1; }

/* Interleaving the two halves of the rows, four times over, transposes them. */
TARGET INLINE void transpose(__m512 rows[FLOATS]) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(FLOATS / 2));
    EACH(stage, 4) {
        __m512 before[FLOATS];
        EACH(row, FLOATS) before[row] = rows[row];
        EACH(row, FLOATS) rows[row] = _mm512_permutex2var_ps(before[row / 2], row % 2 ? high : low, before[row / 2 + FLOATS / 2]);
    }
}

/* Copies `depth` rows and `width` columns of the right operand, and fills each row's last vector with zeros. */
TARGET static void pack(const Matrix *right, const float *corner, Py_ssize_t depth, Py_ssize_t width, __m512 *panel) {
    Py_ssize_t vectors = (width + FLOATS - 1) / FLOATS;
    if (right->per_column == 1) {
        for (Py_ssize_t row = 0; row < depth; row++, corner += right->per_row)
            for (Py_ssize_t first = 0; first < width; first += FLOATS) {
                __builtin_prefetch(corner + first + AHEAD * right->per_row);
                *panel++ = _mm512_maskz_loadu_ps(leading(width - first), corner + first);
            }
        return;
    }
    for (Py_ssize_t first = 0; first < width; first += FLOATS)
        for (Py_ssize_t top = 0; top < depth; top += FLOATS) {
            __m512 square[FLOATS];
            EACH(column, FLOATS) square[column] = _mm512_maskz_loadu_ps(
                first + column < width ? leading(depth - top) : 0, corner + least(first + column, width - 1) * right->per_column + top);
            transpose(square);
            EACH(row, FLOATS) panel[(top + row) * vectors + first / FLOATS] = square[row];
        }
}

/* Multiplies all rows of the left operand, from `corner` on, by one panel. */
TARGET INLINE void sweep(const Task *task, const float *corner, const __m512 *panel, float *out, Py_ssize_t depth,
                         Py_ssize_t width, int adds, const int vectors) {
    const Py_ssize_t stride = task->left.per_column, per_row = task->columns;
    const __m512 scale = _mm512_set1_ps(task->scale);
    const __mmask16 last = leading(width - (vectors - 1) * FLOATS);
    for (Py_ssize_t top = 0, rows = task->rows; top < rows; top += ROWS) {
        const float *left[ROWS];
        __m512 sums[ROWS][VECTORS];
        EACH(row, ROWS) left[row] = corner + least(top + row, rows - 1) * task->left.per_row;
        EACH(row, ROWS) EACH(vector, vectors) sums[row][vector] = _mm512_setzero_ps();
        for (Py_ssize_t step = 0; step < depth; step++) EACH(row, ROWS) {
            __m512 value = _mm512_set1_ps(left[row][step * stride]);
            EACH(vector, vectors) sums[row][vector] = _mm512_fmadd_ps(value, panel[step * vectors + vector], sums[row][vector]);
        }
        EACH(row, ROWS) if (top + row < rows) EACH(vector, vectors) {
            float *place = out + (top + row) * per_row + vector * FLOATS;
            __mmask16 mask = vector < vectors - 1 ? 0xffff : last;
            __builtin_prefetch(place + vectors * FLOATS); /* for the next panel */
            __m512 before = adds ? _mm512_maskz_loadu_ps(mask, place) : _mm512_setzero_ps();
            _mm512_mask_storeu_ps(place, mask, _mm512_fmadd_ps(scale, sums[row][vector], before));
        }
    }
}

/* The columns are shared out evenly, as a narrow last panel would be slow. */
TARGET static void multiply_panel(const void *given, Py_ssize_t part, Lanes *scratch) {
    const Task *task = given;
    Py_ssize_t client = part / task->panels, number = part % task->panels, all = (task->columns + FLOATS - 1) / FLOATS;
    Py_ssize_t first = all * number / task->panels * FLOATS, vectors = all * (number + 1) / task->panels - first / FLOATS;
    Py_ssize_t width = least(vectors * FLOATS, task->columns - first);
    float *out = (float *)task->out + client * task->rows * task->columns + first;
    __m512 *panel = (__m512 *)scratch;
    for (Py_ssize_t start = 0; start < task->depth; start += DEPTH) {
        Py_ssize_t depth = least(DEPTH, task->depth - start);
        pack(&task->right, at(&task->right, client, start, first), depth, width, panel);
#define SWEEP(count) sweep(task, at(&task->left, client, 0, start), panel, out, depth, width, task->adds || start, count)
        vectors == 1 ? SWEEP(1) : vectors == 2 ? SWEEP(2) : vectors == 3 ? SWEEP(3) : SWEEP(4);
    }
}

#define FIELDS(matrix) &(matrix).address, &(matrix).per_client, &(matrix).per_row, &(matrix).per_column

PyObject *matmul(PyObject *module, PyObject *arguments) {
    Task task;
    Py_ssize_t clients;
    int threads;
    if (!PyArg_ParseTuple(arguments, "(nnnn)(nnnn)nnnnnfpi", FIELDS(task.left), FIELDS(task.right), &task.out, &clients,
                          &task.rows, &task.depth, &task.columns, &task.scale, &task.adds, &threads))
        return NULL;
    task.panels = (task.columns + VECTORS * FLOATS - 1) / (VECTORS * FLOATS);
    return share_out(multiply_panel, &task, clients * task.panels, DEPTH * VECTORS * FLOATS / LANES, threads);
}
#else
PyObject *matmul(PyObject *module, PyObject *arguments) { return PyErr_Format(PyExc_NotImplementedError, "it needs AVX-512"); }
#endif

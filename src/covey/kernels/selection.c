/* Column-wise selection, 64 columns at a time. `selection.py` holds the torch twin that gives the same bits. */
#include "loops.h"

typedef struct {
    const char *values;
    Py_ssize_t rows, columns, row_bytes;
    const int32_t *network;
    Py_ssize_t comparators, kept;
    int around_median;
    float *means;
} Selection;

/* The nearest values are neighbours in rank, so they hold exactly one of the ranks r, r + kept, r + 2 kept, ... */
INLINE void add_nearest(const Lanes *sorted, Py_ssize_t rows, Py_ssize_t kept, float *restrict sum) {
    Lanes below, above, best;
    EACH_LANE below[lane] = sorted[(rows - 1) / 2][lane], above[lane] = sorted[rows / 2][lane];
    for (Py_ssize_t first = 0; first < kept; first++) {
        EACH_LANE best[lane] = sorted[first][lane];
        for (Py_ssize_t rank = first + kept; rank < rows; rank += kept) EACH_LANE {
            float rival = sorted[rank][lane];
            best[lane] = below[lane] - best[lane] > rival - above[lane] ? rival : best[lane];
        }
        EACH_LANE sum[lane] += best[lane];
    }
}

FOR_EACH_CPU static void select_columns(Selection task, Lanes *tile) {
    for (Py_ssize_t column = 0; column < task.columns; column += LANES) {
        size_t bytes = sizeof(float) * (task.columns - column < LANES ? task.columns - column : LANES);
        for (Py_ssize_t row = 0; row < task.rows; row++) {
            const float *source = (const float *)(task.values + row * task.row_bytes) + column;
            if (bytes < sizeof(Lanes)) {
                memcpy(tile[row], source, bytes);
                continue;
            }
            EACH_LANE tile[row][lane] = source[lane];
            /* There are more rows than a CPU follows by itself. */
            for (int ahead = 0; ahead < LANES; ahead += LINE_FLOATS) __builtin_prefetch(source + 2 * LANES + ahead, 0, 2);
        }
        sort_lanes(tile, task.network, task.comparators);
        Lanes sum = {0};
        (task.around_median ? add_nearest : add_middle)(tile, task.rows, task.kept, sum);
        EACH_LANE sum[lane] /= (float)task.kept;
        memcpy(task.means + column, sum, bytes);
    }
}

PyObject *column_means(PyObject *module, PyObject *arguments) {
    PyObject *source, *result = NULL;
    Py_buffer matrix, network, means;
    Selection task;
    if (!PyArg_ParseTuple(arguments, "Oy*npw*", &source, &network, &task.kept, &task.around_median, &means)) return NULL;
    if (PyObject_GetBuffer(source, &matrix, PyBUF_STRIDES) == 0) {
        task.values = matrix.buf, task.rows = matrix.shape[0], task.columns = matrix.shape[1];
        task.row_bytes = matrix.strides[0], task.means = means.buf;
        task.network = network.buf, task.comparators = network.len / (2 * sizeof(int32_t));
        Lanes *tile = aligned_alloc(LINE_BYTES, task.rows * sizeof(Lanes));
        if (tile) {
            Py_BEGIN_ALLOW_THREADS
            memset(tile, 0, task.rows * sizeof(Lanes));
            select_columns(task, tile);
            Py_END_ALLOW_THREADS
        }
        result = tile ? Py_NewRef(Py_None) : PyErr_NoMemory();
        free(tile);
        PyBuffer_Release(&matrix);
    }
    PyBuffer_Release(&network);
    PyBuffer_Release(&means);
    return result;
}

/* What the loops share. They take no torch headers and start no threads, and their Python callers check the arguments. */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_CPU __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_CPU
#endif
#define INLINE static inline __attribute__((always_inline))
#define EACH_LANE for (int lane = 0; lane < LANES; lane++)

enum { LANES = 64, LINE_BYTES = 64, LINE_FLOATS = LINE_BYTES / sizeof(float) };
typedef float Lanes[LANES] __attribute__((aligned(LINE_BYTES)));

INLINE void order(float *restrict low, float *restrict high) {
    EACH_LANE {
        float a = low[lane], b = high[lane];
        low[lane] = a < b ? a : b;
        high[lane] = a > b ? a : b;
    }
}

/* A sorting network down all lanes at once, so that each comparator is a few vector minima and maxima. */
INLINE void sort_lanes(Lanes *tile, const int32_t *network, Py_ssize_t comparators) {
    for (const int32_t *pair = network; pair < network + 2 * comparators; pair += 2) order(tile[pair[0]], tile[pair[1]]);
}

INLINE void add_middle(const Lanes *sorted, Py_ssize_t rows, Py_ssize_t kept, float *restrict sum) {
    for (Py_ssize_t rank = (rows - kept) / 2; rank < (rows + kept) / 2; rank++) EACH_LANE sum[lane] += sorted[rank][lane];
}

PyObject *column_means(PyObject *module, PyObject *arguments);
PyObject *sketch(PyObject *module, PyObject *arguments);
PyObject *estimate(PyObject *module, PyObject *arguments);

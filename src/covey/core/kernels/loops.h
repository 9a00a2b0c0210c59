/* What the loops share. They take no torch headers, and their Python callers check the arguments. */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#define HAS_CLONES
#define FOR_EACH_CPU __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_CPU
#endif
#define INLINE static inline __attribute__((always_inline))
#define EACH(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); index++)
#define EACH_LANE for (int lane = 0; lane < LANES; lane++)

enum { LANES = 64, STRETCH = 4096, LINE_BYTES = 64, LINE_FLOATS = LINE_BYTES / sizeof(float) };
typedef float Lanes[LANES] __attribute__((aligned(LINE_BYTES)));

enum { WIDTH = 8 };
typedef float Vector __attribute__((vector_size(WIDTH * sizeof(float)), aligned(sizeof(float))));
typedef float Wide __attribute__((vector_size(2 * sizeof(Vector)), aligned(sizeof(float))));
typedef int32_t VectorMask __attribute__((vector_size(sizeof(Vector)), aligned(sizeof(float))));
typedef int32_t WideMask __attribute__((vector_size(sizeof(Wide)), aligned(sizeof(float))));

INLINE Py_ssize_t least(Py_ssize_t a, Py_ssize_t b) { return a < b ? a : b; }

/* Calls `work` once for each part, with the GIL released. No part's result may depend on another's. */
typedef void (*Work)(const void *task, Py_ssize_t part, Lanes *scratch);
PyObject *share_out(Work work, const void *task, Py_ssize_t parts, Py_ssize_t scratch_rows, int threads);

/* Each lane of these rows in order, as far as the network sees to it. Up to `group_size` rows need none. */
int group_size(void);
void sort_lanes(const float *source, Py_ssize_t stride, Py_ssize_t rows, Py_buffer *network, Lanes *sorted);

INLINE void add_middle(const Lanes *sorted, Py_ssize_t rows, Py_ssize_t kept, float *restrict sum) {
    for (Py_ssize_t rank = (rows - kept) / 2; rank < (rows + kept) / 2; rank++) EACH_LANE sum[lane] += sorted[rank][lane];
}

PyObject *column_means(PyObject *module, PyObject *arguments);
PyObject *sketch(PyObject *module, PyObject *arguments);
PyObject *estimate(PyObject *module, PyObject *arguments);
PyObject *dots(PyObject *module, PyObject *arguments);
PyObject *correct(PyObject *module, PyObject *arguments);
PyObject *matmul(PyObject *module, PyObject *arguments);
PyObject *normal(PyObject *module, PyObject *arguments);
PyObject *pool(PyObject *module, PyObject *arguments);
PyObject *pooled_backward(PyObject *module, PyObject *arguments);
PyObject *tile(PyObject *module, PyObject *arguments);

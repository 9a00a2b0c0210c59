/* For each client, a few rows times many. A BLAS would first copy the many, only to read the copy once. */
#include "loops.h"

enum { ROWS = 5 };
typedef float Quarter __attribute__((vector_size(4 * sizeof(float))));
static const int32_t LANE_NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

typedef struct {
    Py_ssize_t address, per_client, count;
} Rows;

typedef struct {
    Rows few, many;
    Py_ssize_t out, length;
} Product;

typedef struct {
    Product product;
    Rows right;
    Py_ssize_t width, weights;
    float scale;
} Correction;

INLINE const float *rows_of(const Rows *rows, Py_ssize_t client) {
    return (const float *)rows->address + client * rows->per_client;
}

#define DOWN_THE_ROWS(PATCH, size)                           \
    do {                                                     \
        Py_ssize_t top = 0;                                  \
        for (; top + ROWS <= rows; top += ROWS) PATCH(ROWS, size); \
        for (; top + 2 <= rows; top += 2) PATCH(2, size);    \
        if (top < rows) PATCH(1, size);                      \
    } while (0)

#ifdef __x86_64__
#define IN_REGISTER(vector) __asm__("" : "+v"(vector)) /* or the compiler loads it again for each use */
#define HAS_WIDE __builtin_cpu_supports("avx512f")
#define ON(features) __attribute__((target(features)))
#else
#define IN_REGISTER(vector)
#define HAS_WIDE 0
#define ON(features)
#endif

/* Ten sums and three operands fit AVX2's sixteen registers. */
#define Part Vector
#define Mask VectorMask
#define PART WIDTH
#define ACROSS 2
#define NAMED(name) narrow_##name
#define TARGET ON("avx2,fma")
#include "patches.h"

#define Part Wide
#define Mask WideMask
#define PART (2 * WIDTH)
#define ACROSS 4
#define NAMED(name) wide_##name
#define TARGET ON("avx512f")
#include "patches.h"

static void all_dots(const Product *task, Py_ssize_t client, float *out) {
    (HAS_WIDE && task->length >= 2 * WIDTH ? wide_dots : narrow_dots)(task, client, out);
}

static void client_dots(const void *given, Py_ssize_t client, Lanes *unused) {
    const Product *task = given;
    all_dots(task, client, (float *)task->out + client * task->few.count * task->many.count);
}

static void client_correction(const void *given, Py_ssize_t client, Lanes *scratch) {
    const Correction *task = given;
    Py_ssize_t rows = task->product.few.count, count = task->right.count;
    float *overlaps = (float *)scratch, *out = (float *)task->product.out + client * rows * task->width;
    all_dots(&task->product, client, overlaps);
    for (Py_ssize_t row = 0; row < rows; row++)
        for (Py_ssize_t at = 0; at < count; at++) overlaps[row * count + at] *= ((const float *)task->weights)[at];
    (HAS_WIDE && task->width >= 2 * WIDTH ? wide_subtract : narrow_subtract)(task, overlaps, rows_of(&task->right, client), out);
}

/* Tensors come as addresses, since making arrays of them would take as long as a small product. */
#define FIELDS(rows) &(rows).address, &(rows).per_client, &(rows).count

PyObject *dots(PyObject *module, PyObject *arguments) {
    Product task;
    Py_ssize_t clients;
    int threads;
    if (!PyArg_ParseTuple(arguments, "(nnn)(nnn)nnni", FIELDS(task.few), FIELDS(task.many), &task.out, &clients,
                          &task.length, &threads))
        return NULL;
    return share_out(client_dots, &task, clients, 0, threads);
}

PyObject *correct(PyObject *module, PyObject *arguments) {
    Correction task;
    Product *product = &task.product;
    Py_ssize_t clients;
    int threads;
    if (!PyArg_ParseTuple(arguments, "(nnn)(nnn)nnni(nnn)nnf", FIELDS(product->few), FIELDS(product->many), &product->out,
                          &clients, &product->length, &threads, FIELDS(task.right), &task.width, &task.weights, &task.scale))
        return NULL;
    return share_out(client_correction, &task, clients, product->few.count * task.right.count / LANES, threads);
}

/* For each client, a few rows times many. A BLAS would first copy the many, only to read the copy once. */
#include "loops.h"

#ifdef __x86_64__
#define WITH_FMA __attribute__((target("avx2,fma")))
#define IN_REGISTER(vector) __asm__("" : "+x"(vector)) /* or the compiler loads it again for each use */
#else
#define WITH_FMA
#define IN_REGISTER(vector)
#endif

/* Ten sums and three operands fit AVX2's sixteen registers. */
enum { ROWS = 5, PAIR = 2 };
typedef float Half __attribute__((vector_size(WIDTH / 2 * sizeof(float))));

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

WITH_FMA INLINE void patch(const float *few, const float *many, float *out, Py_ssize_t length, Py_ssize_t across,
                           const int rows, const int columns) {
    Py_ssize_t whole = length / WIDTH * WIDTH;
    Vector sums[ROWS][PAIR] = {0};
    for (Py_ssize_t at = 0; at < whole; at += WIDTH) EACH(row, rows) {
        Vector own = *(const Vector *)(few + row * length + at);
        IN_REGISTER(own);
        EACH(column, columns) sums[row][column] += own * *(const Vector *)(many + column * length + at);
    }
    EACH(row, rows) EACH(column, columns) {
        Vector all = sums[row][column];
        Half half = (Half){all[0], all[1], all[2], all[3]} + (Half){all[4], all[5], all[6], all[7]};
        half += (Half){half[2], half[3], half[0], half[1]};
        out[row * across + column] = half[0] + half[1];
    }
    for (Py_ssize_t at = whole; at < length; at++)
        EACH(row, rows) EACH(column, columns)
            out[row * across + column] += few[row * length + at] * many[column * length + at];
}

WITH_FMA INLINE void strip(const float *few, const float *many, float *out, Py_ssize_t length, Py_ssize_t rows,
                           Py_ssize_t across, const int columns) {
    Py_ssize_t top = 0;
    for (; top + ROWS <= rows; top += ROWS) patch(few + top * length, many, out + top * across, length, across, ROWS, columns);
    for (; top + 2 <= rows; top += 2) patch(few + top * length, many, out + top * across, length, across, 2, columns);
    if (top < rows) patch(few + top * length, many, out + top * across, length, across, 1, columns);
}

INLINE const float *rows_of(const Rows *rows, Py_ssize_t client) {
    return (const float *)rows->address + client * rows->per_client;
}

/* One client's few rows stay in the nearest cache while the many pass by. */
WITH_FMA static void all_dots(const Product *task, Py_ssize_t client, float *out) {
    Py_ssize_t rows = task->few.count, columns = task->many.count, length = task->length, first = 0;
    const float *few = rows_of(&task->few, client), *many = rows_of(&task->many, client);
    for (; first + PAIR <= columns; first += PAIR) strip(few, many + first * length, out + first, length, rows, columns, PAIR);
    if (first < columns) strip(few, many + first * length, out + first, length, rows, columns, 1);
}

static void client_dots(const void *given, Py_ssize_t client, Lanes *unused) {
    const Product *task = given;
    all_dots(task, client, (float *)task->out + client * task->few.count * task->many.count);
}

/* out <- scale * out - overlaps @ right, for a few rows and vectors of it. */
WITH_FMA INLINE void subtract(const Correction *task, const float *overlaps, const float *right, float *out,
                              const int rows, const int vectors) {
    Py_ssize_t count = task->right.count, width = task->width;
    Vector sums[ROWS][PAIR] = {0};
    for (Py_ssize_t at = 0; at < count; at++) EACH(row, rows) EACH(vector, vectors)
        sums[row][vector] += overlaps[row * count + at] * *(const Vector *)(right + at * width + vector * WIDTH);
    EACH(row, rows) EACH(vector, vectors) {
        Vector *place = (Vector *)(out + row * width + vector * WIDTH);
        *place = task->scale * *place - sums[row][vector];
    }
}

WITH_FMA INLINE void subtract_strip(const Correction *task, const float *overlaps, const float *right, float *out,
                                    const int vectors) {
    Py_ssize_t top = 0, rows = task->product.few.count, count = task->right.count, width = task->width;
    for (; top + ROWS <= rows; top += ROWS) subtract(task, overlaps + top * count, right, out + top * width, ROWS, vectors);
    for (; top + 2 <= rows; top += 2) subtract(task, overlaps + top * count, right, out + top * width, 2, vectors);
    if (top < rows) subtract(task, overlaps + top * count, right, out + top * width, 1, vectors);
}

WITH_FMA static void client_correction(const void *given, Py_ssize_t client, Lanes *scratch) {
    const Correction *task = given;
    Py_ssize_t rows = task->product.few.count, count = task->right.count, width = task->width, first = 0;
    const float *right = rows_of(&task->right, client), *weights = (const float *)task->weights;
    float *overlaps = (float *)scratch, *out = (float *)task->product.out + client * rows * width;
    all_dots(&task->product, client, overlaps);
    for (Py_ssize_t row = 0; row < rows; row++)
        for (Py_ssize_t at = 0; at < count; at++) overlaps[row * count + at] *= weights[at];
    for (; first + PAIR * WIDTH <= width; first += PAIR * WIDTH) subtract_strip(task, overlaps, right + first, out + first, PAIR);
    for (; first + WIDTH <= width; first += WIDTH) subtract_strip(task, overlaps, right + first, out + first, 1);
    for (; first < width; first++)
        for (Py_ssize_t row = 0; row < rows; row++) {
            float sum = 0;
            for (Py_ssize_t at = 0; at < count; at++) sum += overlaps[row * count + at] * right[at * width + first];
            out[row * width + first] = task->scale * out[row * width + first] - sum;
        }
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

/* 2x2 max pooling after a convolution, and that convolution's backward pass, which visits only the outputs that won.
   Images are channels-last, and so are the weights. */
#include "loops.h"

enum { LOSER = 4, BAND_FLOATS = 32768 };

typedef struct {
    Py_ssize_t scores, pooled, winners, height, width, channels;
    int has_relu;
} Pooling;

typedef VectorMask Mask;
#define CHOSEN(mask, one, other) (((mask) & (Mask)(one)) | (~(mask) & (Mask)(other)))

/* As in torch, the first of equal values wins, and NaN beats any. Under a ReLU, no value that is not positive does.
   Rows pass through the scratch, where a vector may run past a pixel's channels. */
FOR_EACH_CPU static void pool_image(const void *given, Py_ssize_t image, Lanes *scratch) {
    const Pooling *task = given;
    Py_ssize_t channels = task->channels, height = task->height / 2, width = task->width / 2, line = task->width * channels;
    float *in = (float *)scratch, *out = in + 2 * line + WIDTH;
    int32_t *winners = (int32_t *)(out + line + WIDTH);
    const Mask zero = {0}, has_relu = zero - task->has_relu;
    for (Py_ssize_t y = 0; y < height; y++) {
        memcpy(in, (const float *)task->scores + (image * task->height + 2 * y) * line, 2 * line * sizeof(float));
        for (Py_ssize_t x = 0; x < width; x++)
            for (Py_ssize_t at = 0; at < channels; at += WIDTH) {
                const float *corner = in + 2 * x * channels + at;
                Vector best = *(const Vector *)corner;
                Mask winner = zero;
                EACH(other, 3) {
                    Vector value = *(const Vector *)(corner + (other + 1) / 2 * line + (other + 1) % 2 * channels);
                    Mask wins = (value > best) | (value != value);
                    best = (Vector)CHOSEN(wins, value, best), winner = CHOSEN(wins, zero + other + 1, winner);
                }
                Mask is_off = has_relu & (best <= 0);
                *(Mask *)(out + x * channels + at) = CHOSEN(is_off, zero, best);
                *(Mask *)(winners + x * channels + at) = CHOSEN(is_off, zero + LOSER, winner);
            }
        Py_ssize_t first = (image * height + y) * width * channels;
        memcpy((float *)task->pooled + first, out, width * channels * sizeof(float));
        memcpy((int32_t *)task->winners + first, winners, width * channels * sizeof(int32_t));
    }
}

typedef struct {
    Py_ssize_t inputs, weights, gradients, winners, for_inputs, for_weights;
    Py_ssize_t images, height, width, depth, channels, kernel_height, kernel_width, threads;
} Backward;

typedef struct {
    float factor;
    int32_t offset;
} Term;

/* Adds up a piece of the terms in registers, and then the first `kept` values of that to `out`. */
#define ADD_PIECE(Type, vectors, kept)                                                                             \
    do {                                                                                                           \
        enum { STEP = sizeof(Type) / sizeof(float) };                                                              \
        Type sums[vectors] = {0};                                                                                  \
        for (const Term *term = terms; term < terms + count; term++)                                               \
            EACH(index, vectors) sums[index] += term->factor * *(const Type *)(source + at + term->offset + index * STEP); \
        EACH(index, vectors) {                                                                                     \
            Type sum = sums[index];                                                                                \
            if ((index + 1) * STEP <= (kept)) *(Type *)(out + at + index * STEP) += sum;                           \
            else for (int lane = 0; lane < (kept) - index * STEP; lane++) out[at + index * STEP + lane] += sum[lane]; \
        }                                                                                                          \
    } while (0)

/* out += the sum of factor * source[offset:]. It reads up to the next multiple of 32 values. */
INLINE void add_terms(float *out, Py_ssize_t length, const float *source, const Term *terms, Py_ssize_t count) {
    Py_ssize_t at = 0;
#ifdef HAS_CLONES
    if (__builtin_cpu_supports("avx512f"))
        for (; at + 96 <= length; at += 96) ADD_PIECE(Wide, 6, 96);
#endif
    for (; at + 64 <= length; at += 64) ADD_PIECE(Vector, 8, 64);
    for (; at + WIDTH < length; at += 32) ADD_PIECE(Vector, 4, length - at);
    if (at < length) ADD_PIECE(Vector, 1, length - at);
}

FOR_EACH_CPU static void image_gradient(const void *given, Py_ssize_t image, Lanes *scratch) {
    const Backward *task = given;
    Py_ssize_t height = (task->height - task->kernel_height + 1) / 2, width = (task->width - task->kernel_width + 1) / 2;
    Py_ssize_t channels = task->channels, line = task->width * task->depth, run = task->kernel_width * task->depth;
    float *out = (float *)task->for_inputs + image * task->height * line;
    Term *terms = (Term *)scratch;
    memset(out, 0, task->height * line * sizeof(float));
    for (Py_ssize_t y = 0, at = image * height * width * channels; y < height; y++)
        for (Py_ssize_t x = 0; x < width; x++) {
            Py_ssize_t counts[LOSER + 1] = {0};
            for (Py_ssize_t channel = 0; channel < channels; channel++, at++) {
                int32_t winner = ((const int32_t *)task->winners)[at];
                terms[winner * channels + counts[winner]++] =
                    (Term){((const float *)task->gradients)[at], channel * task->kernel_height * run};
            }
            for (int winner = 0; winner < LOSER; winner++)
                for (Py_ssize_t row = 0; counts[winner] && row < task->kernel_height; row++)
                    add_terms(out + (2 * y + winner / 2 + row) * line + (2 * x + winner % 2) * task->depth, run,
                              (const float *)task->weights + row * run, terms + winner * channels, counts[winner]);
        }
}

/* A part is a share of the output channels. They all go through a band of one image while that is in the cache. */
FOR_EACH_CPU static void weight_gradient(const void *given, Py_ssize_t part, Lanes *scratch) {
    const Backward *task = given;
    Py_ssize_t height = (task->height - task->kernel_height + 1) / 2, width = (task->width - task->kernel_width + 1) / 2;
    Py_ssize_t channels = task->channels, depth = task->depth, line = task->width * depth, run = task->kernel_width * depth;
    Py_ssize_t band = BAND_FLOATS / (2 * line) + 1;
    const int32_t corners[LOSER + 1] = {0, depth, line, line + depth, 0};
    Term *terms = (Term *)scratch;
    for (Py_ssize_t image = 0; image < task->images; image++)
        for (Py_ssize_t top = 0; top < height; top += band)
            for (Py_ssize_t channel = part; channel < channels; channel += task->threads) {
                Py_ssize_t count = 0, at = (image * height + top) * width * channels + channel;
                for (Py_ssize_t y = 0; y < least(band, height - top); y++)
                    for (Py_ssize_t x = 0; x < width; x++, at += channels) {
                        int32_t winner = ((const int32_t *)task->winners)[at];
                        terms[count] = (Term){((const float *)task->gradients)[at], 2 * (y * line + x * depth) + corners[winner]};
                        count += winner != LOSER;
                    }
                for (Py_ssize_t row = 0; row < task->kernel_height; row++)
                    add_terms((float *)task->for_weights + (channel * task->kernel_height + row) * run, run,
                              (const float *)task->inputs + (image * task->height + 2 * top + row) * line, terms, count);
            }
}

PyObject *pool(PyObject *module, PyObject *arguments) {
    Pooling task;
    Py_ssize_t images;
    int threads;
    if (!PyArg_ParseTuple(arguments, "nnn(nnnn)pi", &task.scores, &task.pooled, &task.winners, &images, &task.height,
                          &task.width, &task.channels, &task.has_relu, &threads))
        return NULL;
    return share_out(pool_image, &task, images, (4 * task.width * task.channels + 3 * WIDTH) / LANES, threads);
}

/* `for_weights` is added to, and `for_inputs` is overwritten. Either may be 0. */
PyObject *pooled_backward(PyObject *module, PyObject *arguments) {
    Backward task;
    if (!PyArg_ParseTuple(arguments, "nnnnnn(nnnn)(nnn)n", &task.inputs, &task.weights, &task.gradients, &task.winners,
                          &task.for_inputs, &task.for_weights, &task.images, &task.height, &task.width, &task.depth,
                          &task.channels, &task.kernel_height, &task.kernel_width, &task.threads))
        return NULL;
    Py_ssize_t scratch_rows = ((LOSER + 1) * task.channels + BAND_FLOATS / 4 + task.width) * sizeof(Term) / sizeof(Lanes);
    PyObject *done = share_out(image_gradient, &task, task.for_inputs ? task.images : 0, scratch_rows, task.threads);
    if (!done || !task.for_weights) return done;
    Py_DECREF(done);
    return share_out(weight_gradient, &task, task.threads, scratch_rows, task.threads);
}

/* The loops of dots.c, which includes them once for each size of vector. It defines Part, Mask, PART, ACROSS, NAMED and TARGET. */

TARGET INLINE void NAMED(patch)(const float *few, const float *many, float *out, Py_ssize_t length, Py_ssize_t across,
                                const int rows, const int columns) {
    Part sums[ROWS][ACROSS] = {0};
    Py_ssize_t at = 0;
    for (; at + PART <= length; at += PART) {
        EACH(column, columns) __builtin_prefetch(many + (columns + column) * length + at); /* for the next patch */
        EACH(row, rows) {
            Part value = *(const Part *)(few + row * length + at);
            IN_REGISTER(value);
            EACH(column, columns) sums[row][column] += value * *(const Part *)(many + column * length + at);
        }
    }
    if (at && at < length) { /* the last vector overlaps the one before, and is masked */
        Mask fresh = *(const Mask *)(LANE_NUMBERS) >= (int32_t)(at + PART - length);
        EACH(row, rows) EACH(column, columns)
            sums[row][column] += (Part)(fresh & (Mask)(*(const Part *)(few + (row + 1) * length - PART) *
                                                       *(const Part *)(many + (column + 1) * length - PART)));
        at = length;
    }
    EACH(row, rows) EACH(column, columns) {
        union { Part whole; Quarter quarters[PART / 4]; } sum = {sums[row][column]};
        Quarter four = sum.quarters[0];
        EACH(quarter, PART / 4 - 1) four += sum.quarters[quarter + 1];
        four += (Quarter){four[2], four[3], four[0], four[1]};
        out[row * across + column] = four[0] + four[1];
    }
    for (; at < length; at++)
        EACH(row, rows) EACH(column, columns)
            out[row * across + column] += few[row * length + at] * many[column * length + at];
}

/* One client's few rows stay in the nearest cache while the many pass by. */
TARGET static void NAMED(dots)(const Product *task, Py_ssize_t client, float *out) {
    Py_ssize_t rows = task->few.count, across = task->many.count, length = task->length, first = 0;
    const float *few = rows_of(&task->few, client), *many = rows_of(&task->many, client);
#define PATCH(count, columns) \
    NAMED(patch)(few + top * length, many + first * length, out + top * across + first, length, across, count, columns)
    for (; first + ACROSS <= across; first += ACROSS) DOWN_THE_ROWS(PATCH, ACROSS);
    for (; first + 2 <= across; first += 2) DOWN_THE_ROWS(PATCH, 2);
    if (first < across) DOWN_THE_ROWS(PATCH, 1);
#undef PATCH
}

/* out <- scale * out - overlaps @ right, for a few rows and vectors of it. The first `done` values stay as they are. */
TARGET INLINE void NAMED(subtract_patch)(const Correction *task, const float *overlaps, const float *right, float *out,
                                         int32_t done, const int rows, const int vectors) {
    Py_ssize_t count = task->right.count, width = task->width;
    Part sums[ROWS][ACROSS] = {0};
    for (Py_ssize_t at = 0; at < count; at++) EACH(row, rows) EACH(vector, vectors)
        sums[row][vector] += overlaps[row * count + at] * *(const Part *)(right + at * width + vector * PART);
    Mask fresh = *(const Mask *)(LANE_NUMBERS) >= done;
    EACH(row, rows) EACH(vector, vectors) {
        Part *place = (Part *)(out + row * width + vector * PART);
        *place = (Part)((fresh & (Mask)(task->scale * *place - sums[row][vector])) | (~fresh & (Mask)*place));
    }
}

/* The width must be at least one vector. */
TARGET static void NAMED(subtract)(const Correction *task, const float *overlaps, const float *right, float *out) {
    Py_ssize_t rows = task->product.few.count, width = task->width, first = 0;
    int32_t done = 0;
#define PATCH(count_of_rows, vectors) \
    NAMED(subtract_patch)(task, overlaps + top * task->right.count, right + first, out + top * width + first, done, count_of_rows, vectors)
    for (; first + ACROSS * PART <= width; first += ACROSS * PART) DOWN_THE_ROWS(PATCH, ACROSS);
    for (; first < width; first += PART) {
        done = first - least(first, width - PART), first -= done;
        DOWN_THE_ROWS(PATCH, 1);
    }
#undef PATCH
}

#undef Part
#undef Mask
#undef PART
#undef ACROSS
#undef NAMED
#undef TARGET

/* One thread sums each weight in the order of the rank, so a merge repeats exactly. */
#include "lib/models/adapter/lora.h"

#include <assert.h>
#include <omp.h>
#include <stdlib.h>

#include "kernels/sizes.h"
#include "lib/io/files.h"

enum { STRIP_ROWS = 256 };

typedef struct {
    const oq_lora *lora;
    float *right;          /* [rank, columns] */
    float *rows;           /* one for each thread */
    double *column_scales; /* for magnitudes by column */
} merger;

static float element(oq_factor factor, oq_float_type type, size_t row, size_t column) {
    return oq_load_float(factor.tensor->data, type,
                         factor.first + row * factor.row_stride + column * factor.column_stride);
}

static oq_status open_merger(merger *m, const oq_lora *lora, oq_error *err) {
    *m = (merger){.lora = lora,
                  .right = calloc(lora->rank * lora->columns + 1, sizeof *m->right),
                  .rows = calloc((size_t)omp_get_max_threads() * lora->columns + 1, sizeof *m->rows),
                  .column_scales = calloc(lora->columns + 1, sizeof *m->column_scales)};
    if (!m->right || !m->rows || !m->column_scales)
        return OQ_NO_MEMORY(err);
    for (size_t k = 0; k < lora->rank; k++) {
        oq_float_type type = oq_tensor_type(lora->right.tensor);
        for (size_t column = 0; column < lora->columns; column++)
            m->right[k * lora->columns + column] = element(lora->right, type, k, column);
    }
    return OQ_OK;
}

static void close_merger(merger *m) {
    const oq_tensor *read[] = {m->lora->left.tensor, m->lora->right.tensor, m->lora->magnitudes};
    for (size_t i = 0; i < OQ_COUNT(read); i++)
        if (read[i] && read[i]->bytes)
            oq_release_pages(read[i]->data, read[i]->bytes);
    free(m->right);
    free(m->rows);
    free(m->column_scales);
}

/* The change is summed first, since each of its terms may be too small to move a weight. */
static void add_change(const merger *m, size_t row, const void *from, oq_float_type type, float *restrict sum) {
    const oq_lora *lora = m->lora;
    size_t columns = lora->columns;
    oq_float_type left_type = lora->rank ? oq_tensor_type(lora->left.tensor) : OQ_F32;
    memset(sum, 0, columns * sizeof *sum);
    for (size_t k = 0; k < lora->rank; k++) {
        const float left = element(lora->left, left_type, row, k), *right = m->right + k * columns;
        for (size_t i = 0; i < columns; i++)
            sum[i] += left * right[i];
    }
    for (size_t i = 0; i < columns; i++)
        sum[i] = oq_load_float(from, type, i) + lora->scale * sum[i];
}

static double scale_to_magnitude(const oq_lora *lora, size_t index, double squares) {
    return squares > 0 ? oq_load_float(lora->magnitudes->data, oq_tensor_type(lora->magnitudes), index) / sqrt(squares)
                       : 0;
}

static void merge_row(const merger *m, size_t row, const void *from, oq_float_type from_type, void *to,
                      oq_float_type to_type) {
    const oq_lora *lora = m->lora;
    float *sum = m->rows + (size_t)omp_get_thread_num() * lora->columns;
    add_change(m, row, from, from_type, sum);
    if (lora->magnitudes) {
        double squares = 0;
        for (size_t i = 0; !lora->by_column && i < lora->columns; i++)
            squares += (double)sum[i] * sum[i];
        double own = scale_to_magnitude(lora, row, squares);
        for (size_t i = 0; i < lora->columns; i++)
            sum[i] *= (float)(lora->by_column ? m->column_scales[i] : own);
    }
    for (size_t i = 0; i < lora->columns; i++)
        oq_store_float(to, to_type, i, sum[i]);
}

oq_status oq_lora_merge_layer(const oq_lora *lora, const oq_layer *layer, oq_float_type type, void *weights,
                              oq_error *err) {
    assert(lora->rows == layer->rows && lora->columns == layer->columns);
    merger m;
    oq_status status = open_merger(&m, lora, err);
    size_t rows = status == OQ_OK ? lora->rows : 0;
#pragma omp parallel for schedule(static)
    for (size_t row = 0; row < rows; row++) {
        char *own = (char *)weights + row * lora->columns * oq_float_size(type);
        merge_row(&m, oq_stored_row(layer, row), own, type, own, type);
    }
    close_merger(&m);
    return status;
}

static void measure_columns(const merger *m, const oq_tensor *from) {
    const oq_lora *lora = m->lora;
    oq_float_type type = oq_tensor_type(from);
    size_t row_bytes = lora->columns * oq_float_size(type);
    for (size_t first = 0, end; first < lora->rows; first = end) {
        end = smaller(first + STRIP_ROWS, lora->rows);
        for (size_t row = first; row < end; row++) {
            add_change(m, row, from->data + row * row_bytes, type, m->rows);
            for (size_t i = 0; i < lora->columns; i++)
                m->column_scales[i] += (double)m->rows[i] * m->rows[i];
        }
        oq_release_pages(from->data + first * row_bytes, (end - first) * row_bytes);
    }
    for (size_t i = 0; i < lora->columns; i++)
        m->column_scales[i] = scale_to_magnitude(lora, i, m->column_scales[i]);
}

oq_status oq_lora_merge_table(const oq_lora *lora, const oq_tensor *from, oq_float_type type, void *to, oq_error *err) {
    merger m;
    oq_status status = open_merger(&m, lora, err);
    if (status == OQ_OK && lora->magnitudes && lora->by_column)
        measure_columns(&m, from);
    oq_float_type own = oq_tensor_type(from);
    size_t from_bytes = lora->columns * oq_float_size(own), to_bytes = lora->columns * oq_float_size(type);
    for (size_t first = 0, end; status == OQ_OK && first < lora->rows; first = end) {
        end = smaller(first + STRIP_ROWS, lora->rows);
#pragma omp parallel for schedule(static)
        for (size_t row = first; row < end; row++)
            merge_row(&m, row, from->data + row * from_bytes, own, (char *)to + row * to_bytes, type);
        oq_release_pages(from->data + first * from_bytes, (end - first) * from_bytes);
        oq_release_pages((char *)to + first * to_bytes, (end - first) * to_bytes);
    }
    close_merger(&m);
    return status;
}

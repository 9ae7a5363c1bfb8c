#include "lib/calibrate/stages/tables.h"

#include <stdlib.h>

#include "kernels/sizes.h"
#include "lib/notify.h"

/* A table goes through in strips, in the buffers of the block's first linear and the slab of its originals. */
typedef struct {
    const oq_streams *streams;
    const oq_gptq *gptq; /* optional */
    oq_device *device;
    const oq_tensor *tensor;
    oq_layer layer;
    double tokens; /* that went into the Hessian, which waits in GPTQ's `input_drift` */

    size_t strip_rows;
    oq_operand *weight;
    void *scratch;
} table;

/* Of the head's inputs. An embedding that is not the head has none, and so gets the closest codes. */
static void gather_hessian(table *t, bool is_head) {
    const oq_streams *s = t->streams;
    const oq_checkpoint *source = s->runner->checkpoint;
    oq_norm_spec spec = source->model.architecture.norm;
    size_t width = t->layer.columns, end = is_head ? s->n_training : 0;
    float *hidden = oq_block_input(s->block), *gain = s->target, *bias = source->final_bias ? gain + width : NULL;
    t->tokens = (double)(end * s->block->shape.length);
    t->device->ops->clear(t->device, t->gptq->input_drift, width * width * sizeof(float));
    oq_upload_floats(t->device, source->outer[OQ_FINAL_NORM], oq_final_gain_offset(source), gain);
    if (bias)
        oq_upload_floats(t->device, source->final_bias, 0, bias);
    for (size_t first = 0, count; first < end; first += count) {
        count = oq_runner_batch(s->runner, first, end);
        oq_norm_op norm = {.tokens = count * s->block->shape.length,
                           .width = width,
                           .centered = spec.centered,
                           .epsilon = spec.epsilon,
                           .x = hidden,
                           .gain = gain,
                           .bias = bias,
                           .y = t->gptq->inputs};
        oq_stream_read(&s->original, first, count, hidden);
        t->device->ops->norm_forward(t->device, &norm);
        oq_product_op hessian =
            oq_hessian_op(t->gptq->inputs, norm.tokens, width, true, OQ_EXACT, t->gptq->input_drift);
        t->device->ops->product(t->device, &hessian);
    }
}

/* Gives the op that converts the strip, unrounded. */
static oq_fake_quant_op upload_strip(const table *t, size_t first_row, size_t rows) {
    void *staging = t->streams->runner->slab;
    oq_fake_quant_op convert = {.rows = rows,
                                .columns = t->layer.columns,
                                .original = staging,
                                .original_type = oq_tensor_type(t->tensor),
                                .temp_weight = t->weight};
    size_t row_bytes = convert.columns * oq_float_size(convert.original_type);
    t->device->ops->upload(t->device, staging, t->tensor->data + first_row * row_bytes, rows * row_bytes);
    oq_release_pages(t->tensor->data + first_row * row_bytes, rows * row_bytes);
    return convert;
}

static oq_recorded_slice lay_out_rows(const table *t, size_t rows, oq_arena *arena) {
    oq_recorded_slice slice = {.codes = oq_take(arena, rows, t->layer.columns)};
    slice.grids = oq_take(arena, rows * oq_layer_groups(&t->layer), sizeof *slice.grids);
    slice.super_scales = oq_take(arena, rows * (t->layer.columns / OQ_SUPER_BLOCK), sizeof *slice.super_scales);
    return slice;
}

static void fit_grids(const table *t, oq_fake_quant_op op, oq_recorded_slice out) {
    op.grid = oq_layer_grid(&t->layer);
    op.codes = out.codes;
    op.group_grid = out.grids;
    op.super_scales = out.super_scales;
    t->device->ops->fake_quant_forward(t->device, &op);
}

/* Fitting the grids leaves rounded weights, and GPTQ needs the unrounded ones. */
static oq_status round_strip(const table *t, size_t first_row, size_t rows, oq_error *err) {
    oq_recorded_slice out = lay_out_rows(t, t->strip_rows, &(oq_arena){t->scratch, 0});
    size_t columns = t->layer.columns;
    oq_fake_quant_op convert = upload_strip(t, first_row, rows);
    fit_grids(t, convert, out);
    if (!t->gptq)
        return OQ_OK;
    t->device->ops->fake_quant_forward(t->device, &convert);
    oq_gptq_layer layer = {.rows = rows,
                           .columns = columns,
                           .tokens = &t->tokens,
                           .grid = oq_layer_grid(&t->layer),
                           .search = t->gptq->search,
                           .hessian = t->gptq->input_drift,
                           .weight = t->weight,
                           .codes = out.codes,
                           .group_grid = out.grids,
                           .super_scales = out.super_scales};
    return oq_gptq_solve(&t->gptq->solver, &layer, err);
}

static oq_status download_strip(const table *t, size_t rows, oq_recorded_slice to, size_t at, oq_error *err) {
    oq_recorded_slice from = lay_out_rows(t, t->strip_rows, &(oq_arena){t->scratch, 0});
    size_t columns = t->layer.columns, groups = oq_layer_groups(&t->layer),
           runs = t->layer.grid.max_sub_scale ? columns / OQ_SUPER_BLOCK : 0;
    OQ_TRY(t->device->ops->download(t->device, to.codes + at * columns, from.codes, rows * columns, err));
    OQ_TRY(
        t->device->ops->download(t->device, to.grids + at * groups, from.grids, rows * groups * sizeof *to.grids, err));
    return t->device->ops->download(t->device, to.super_scales + at * runs, from.super_scales,
                                    rows * runs * sizeof *to.super_scales, err);
}

/* `part_rows` are gathered on the host for each write. */
static oq_status export_strips(const table *t, oq_export *export, void *on_host, size_t part_rows, oq_error *err) {
    oq_recorded_slice rounded = lay_out_rows(t, part_rows, &(oq_arena){on_host, 0});
    oq_layer part = t->layer;
    for (size_t first = 0; first < t->layer.rows; first += part.rows) {
        part.rows = smaller(part_rows, t->layer.rows - first);
        for (size_t done = 0, rows; done < part.rows; done += rows) {
            rows = smaller(t->strip_rows, part.rows - done);
            OQ_TRY(oq_advance(t->streams->meter->progress, t->layer.role,
                              (double)(first + done) / (double)t->layer.rows, err));
            OQ_TRY(round_strip(t, first + done, rows, err));
            OQ_TRY(download_strip(t, rows, rounded, done, err));
        }
        OQ_TRY(oq_export_linear(
            export, &(oq_quantized){&part, rounded.codes, rounded.grids, rounded.super_scales, first, 0}, err));
    }
    return OQ_OK;
}

static oq_status export_table(const oq_streams *s, const oq_gptq *gptq, oq_outer which, oq_export *export,
                              oq_error *err) {
    const oq_block *block = s->block;
    const oq_checkpoint *source = s->runner->checkpoint;
    const oq_node *linear = oq_graph_find(&block->graph, OQ_NODE_LINEAR);
    table t = {
        .streams = s,
        .device = block->device,
        .tensor = source->outer[which],
        .layer = oq_scheme_outer(export->scheme, which),
        .gptq = source->outer[OQ_FINAL_NORM] && !source->outer[OQ_PROJECTION_OUT] ? gptq : NULL,
        .weight = block->nodes[linear - block->graph.nodes].temp_weight,
        .scratch = block->matrix_scratch,
    };
    if (!oq_stores_packed(export->scheme, which))
        return OQ_OK;
    size_t weights = oq_node_weights(linear), row_bytes = t.layer.columns * oq_float_size(oq_tensor_type(t.tensor));
    size_t rounded_row_bytes = 2 * t.layer.columns + oq_layer_groups(&t.layer) * sizeof(oq_group_grid);
    t.strip_rows = smaller(smaller(linear->width, weights / t.layer.columns),
                           smaller(s->runner->slab_bytes / row_bytes, weights * sizeof(float) / rounded_row_bytes));
    size_t part_rows =
        export->format == &oq_format_gguf || export->format == &oq_format_mlx ? t.strip_rows : t.layer.rows;
    if (t.gptq)
        gather_hessian(&t, t.tensor == source->outer[OQ_HEAD]);
    oq_arena measured = {0};
    lay_out_rows(&t, part_rows, &measured);
    void *on_host = malloc(measured.used);
    oq_status status = on_host ? export_strips(&t, export, on_host, part_rows, err) : OQ_NO_MEMORY(err);
    free(on_host);
    return status;
}

oq_status oq_export_tables(const oq_streams *s, const oq_gptq *gptq, oq_export *export, oq_error *err) {
    for (oq_outer which = OQ_EMBEDDING; which <= OQ_POSITIONS; which++)
        OQ_TRY(export_table(s, gptq, which, export, err));
    return OQ_OK;
}

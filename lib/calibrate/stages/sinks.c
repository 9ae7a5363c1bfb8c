#include "lib/calibrate/stages/sinks.h"

#include "kernels/sizes.h"
#include "lib/calibrate/stages/gptq_solver.h"

#define USUAL_ROOM ((size_t)128)

void oq_sinks_lay_out(oq_sink_buffers *buffers, const oq_runner *runner, size_t most_columns, oq_arena *arena) {
    buffers->room = larger(USUAL_ROOM, runner->shape.windows);
    buffers->inputs = oq_take(arena, buffers->room * most_columns, sizeof(float));
    buffers->misses = oq_take(arena, buffers->room * runner->checkpoint->model.architecture.width, sizeof(float));
}

void oq_collect_sinks(oq_sinks *s, const oq_operand *inputs, const oq_operand *misses, size_t windows, size_t length) {
    if (s->count + windows > s->buffers->room)
        oq_add_sinks(s);
    oq_to_floats(s->device, inputs, windows, s->columns, length, s->buffers->inputs + s->count * s->columns);
    oq_to_floats(s->device, misses, windows, s->rows, length, s->buffers->misses + s->count * s->rows);
    s->count += windows;
}

static void subtract_outputs(const oq_sinks *s) {
    oq_to_floats(s->device, s->weight, s->rows, s->columns, 1, s->float_weight);
    s->device->ops->product(s->device, &(oq_product_op){.rows = s->count,
                                                        .columns = s->rows,
                                                        .inner = s->columns,
                                                        .a = {s->buffers->inputs, s->columns, false},
                                                        .b = {s->float_weight, s->columns, true},
                                                        .scale = -1,
                                                        .add = true,
                                                        .y = s->buffers->misses,
                                                        .y_stride = s->rows});
}

void oq_add_sinks(oq_sinks *s) {
    if (!s->count)
        return;
    if (s->weight)
        subtract_outputs(s);
    s->device->ops->product(s->device, &(oq_product_op){.rows = s->rows,
                                                        .columns = s->columns,
                                                        .inner = s->count,
                                                        .a = {s->buffers->misses, s->rows, true},
                                                        .b = {s->buffers->inputs, s->columns, false},
                                                        .scale = 1 / s->trust - 1,
                                                        .add = true,
                                                        .y = s->drift,
                                                        .y_stride = s->columns});
    s->count = 0;
}

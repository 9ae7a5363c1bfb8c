#include "lib/calibrate/workbench.h"

#include <stdlib.h>

#include "kernels/sizes.h"
#include "lib/notify.h"

#define GATHERED_TOKENS ((size_t)1024)

size_t oq_statistics_offset(const oq_workbench *bench, size_t site, bool of_weights) {
    return (2 * site + of_weights) * 3 * bench->runner.n_columns;
}

static size_t statistics_floats(const oq_workbench *bench) {
    return oq_statistics_offset(bench, OQ_MAX_SITES, false);
}

static void lay_out_second_order(oq_workbench *bench, oq_arena *arena) {
    oq_second_order_room *room = &bench->second_order;
    oq_device *device = bench->runner.device;
    size_t batch_tokens = bench->settings->batch * bench->settings->length;
    size_t width = bench->runner.checkpoint->model.architecture.width;
    room->tokens = larger(GATHERED_TOKENS / batch_tokens, 1) * batch_tokens;
    room->inputs = oq_take(arena, room->tokens * room->sizes.columns, oq_float_size(device->compute_type));
    room->misses = oq_take(arena, room->tokens * width, oq_float_size(device->compute_type));
    room->input_drift = oq_take(arena, width * width, sizeof(float));
    room->energies = oq_take(arena, room->sizes.columns, sizeof(float));
    oq_feedback_lay_out(&room->solver, device, room->sizes, arena);
}

static size_t lay_out(oq_workbench *bench) {
    oq_runner *runner = &bench->runner;
    oq_arena arena = {bench->memory, 0};
    oq_trainer_lay_out(&bench->trainer, &runner->block, larger(runner->n_parameters, runner->n_adjustments), &arena);
    bench->kept = oq_take(&arena, runner->n_parameters, sizeof(float));
    bench->kept_record = oq_take(&arena, runner->record_bytes, 1);
    bench->statistics = oq_take(&arena, statistics_floats(bench), sizeof(float));
    bench->words = oq_take(&arena, bench->samples->n_training, sizeof(uint32_t));
    oq_arena afterwards = arena;
    if (bench->settings->second_order)
        lay_out_second_order(bench, &arena);
    if (bench->settings->learns)
        oq_divergence_lay_out(&bench->divergence, runner->device, runner->checkpoint,
                              bench->settings->batch * bench->settings->length, &afterwards);
    return larger(arena.used, afterwards.used);
}

static oq_status measure_linear(void *sizes, const oq_node *node, const oq_layer *layer, oq_error *err) {
    (void)err;
    if (node->kind == OQ_NODE_LINEAR)
        oq_feedback_widen(sizes, node->width, layer->columns);
    return OQ_OK;
}

static void place_streams(oq_workbench *bench, size_t host_room) {
    const oq_settings *settings = bench->settings;
    oq_device *device = bench->runner.device;
    size_t for_training = settings->aug_loss + (settings->second_order ? OQ_INNER_STREAMS : 0);
    size_t windows = 2 * bench->samples->windows.count + for_training * bench->samples->n_training + oq_held_out(bench);
    size_t bytes = bench->stream_bytes = windows * bench->runner.window_bytes;
    size_t available = device->is_host ? 0 : device->ops->available_bytes(device);
    if (bench->need.device + bytes <= available - available / 16) {
        bench->stream_home = OQ_STREAMS_ON_DEVICE;
        bench->need.device += bytes;
    } else if (oq_host_bytes(device, bench->need) + bytes <= host_room - host_room / 16) {
        bench->stream_home = OQ_STREAMS_ON_HOST;
        bench->need.host += bytes;
    } else {
        bench->stream_home = OQ_STREAMS_ON_DISK;
    }
}

oq_status oq_workbench_plan(oq_workbench *bench, oq_device *device, const oq_checkpoint *checkpoint,
                            const oq_settings *settings, const oq_samples *samples, size_t host_room, oq_error *err) {
    oq_runner *runner = &bench->runner;
    *bench = (oq_workbench){.settings = settings, .samples = samples, .stage = "calibrating"};
    oq_block_shape shape = {settings->batch, settings->length, true, settings->rounding_steps > 0};
    OQ_TRY(oq_runner_plan(runner, device, checkpoint, shape, err));
    OQ_TRY(oq_model_each_layer(&checkpoint->model, measure_linear, &bench->second_order.sizes, err));
    if (settings->polish_steps)
        oq_store_plan(&bench->store, runner);
    bench->work = oq_count_work(settings, &checkpoint->model.architecture, samples->n_training, oq_held_out(bench));
    bench->need = runner->need;
    bench->need.device += lay_out(bench);
    bench->need.host += (runner->n_parameters + statistics_floats(bench)) * sizeof(float);
    bench->need.host +=
        larger(runner->slab_bytes / 2, runner->record_bytes); /* a layer's mapped pages, or a record on its way out */
    place_streams(bench, host_room);
    return OQ_OK;
}

static oq_status open_stream(oq_workbench *bench, oq_stream *stream, size_t windows, oq_error *err) {
    const oq_runner *runner = &bench->runner;
    if (bench->stream_home == OQ_STREAMS_ON_DISK)
        return oq_stream_open_on_disk(stream, runner->device, bench->directory, windows, runner->window_bytes, err);
    return oq_stream_open(stream, runner->device,
                          bench->stream_home == OQ_STREAMS_ON_DEVICE ? OQ_DEVICE_MEMORY : OQ_PINNED_MEMORY,
                          larger(windows, 1), runner->window_bytes, err);
}

static oq_status open_streams(oq_workbench *bench, oq_error *err) {
    oq_windows windows = bench->samples->windows;
    size_t training = bench->samples->n_training;
    OQ_TRY(open_stream(bench, &bench->original, windows.count, err));
    OQ_TRY(open_stream(bench, &bench->quantized, windows.count, err));
    OQ_TRY(open_stream(bench, &bench->plain, oq_held_out(bench), err));
    for (size_t i = 0; bench->settings->second_order && i < OQ_INNER_STREAMS; i++)
        OQ_TRY(open_stream(bench, &bench->inner[i], training, err));
    if (bench->settings->aug_loss)
        OQ_TRY(open_stream(bench, &bench->blended, training, err));
    OQ_TRY(oq_embed(&bench->runner, windows, &bench->original, err));
    OQ_TRY(oq_embed(&bench->runner, windows, &bench->quantized, err));
    return oq_embed(&bench->runner, oq_windows_slice(windows, training, oq_held_out(bench)), &bench->plain, err);
}

oq_status oq_workbench_open(oq_workbench *bench, oq_team *team, const char *directory, const oq_progress *progress,
                            oq_error *err) {
    oq_runner *runner = &bench->runner;
    oq_device *device = runner->device;
    bench->team = team;
    bench->directory = directory;
    bench->progress = progress;
    bench->host_parameters = calloc(runner->n_parameters, sizeof(float));
    bench->host_statistics = calloc(statistics_floats(bench), sizeof(float));
    bench->host_vectors = calloc(2 * (runner->extents.rows + runner->n_columns), sizeof(float));
    bench->host_words = calloc(bench->samples->n_training, sizeof(uint32_t));
    bench->order = calloc(bench->samples->n_training, sizeof(size_t));
    const oq_architecture *model = &runner->checkpoint->model.architecture;
    runner->starved = bench->starved = calloc(model->n_blocks * model->experts.count + 1, sizeof(bool));
    bench->second_order.solver.host = malloc(oq_feedback_host_bytes(bench->second_order.sizes));
    if (!bench->second_order.solver.host || !bench->host_parameters || !bench->host_statistics ||
        !bench->host_vectors || !bench->host_words || !bench->order || !bench->starved)
        return OQ_NO_MEMORY(err);
    if (bench->store.bytes)
        OQ_TRY(oq_shelf_open(&bench->store.shelf, device, directory, bench->store.bytes, err));
    OQ_TRY(oq_runner_open(runner, err));
    OQ_TRY(device->ops->allocate(device, OQ_DEVICE_MEMORY, lay_out(bench), &bench->memory, err));
    lay_out(bench);
    return open_streams(bench, err);
}

static void close_block_streams(oq_workbench *bench) {
    for (size_t i = 0; i < OQ_INNER_STREAMS; i++)
        oq_stream_close(&bench->inner[i]);
    oq_stream_close(&bench->blended);
}

void oq_workbench_leave_blocks(oq_workbench *bench) {
    close_block_streams(bench);
    oq_divergence_load(&bench->divergence);
}

void oq_workbench_close(oq_workbench *bench) {
    oq_device *device = bench->runner.device;
    oq_runner_close(&bench->runner);
    oq_shelf_close(&bench->store.shelf);
    oq_stream_close(&bench->original);
    oq_stream_close(&bench->quantized);
    oq_stream_close(&bench->plain);
    close_block_streams(bench);
    free(bench->second_order.solver.host);
    if (device)
        device->ops->release(device, OQ_DEVICE_MEMORY, bench->memory);
    free(bench->host_parameters);
    free(bench->host_statistics);
    free(bench->host_vectors);
    free(bench->host_words);
    free(bench->order);
    free(bench->starved);
    *bench = (oq_workbench){0};
}

const oq_stream *oq_original_stream(const oq_workbench *bench, oq_value node) {
    const oq_graph *graph = &bench->runner.block.graph;
    if (node + 1 == graph->count)
        return &bench->original;
    size_t earlier = 0;
    for (oq_value i = 0; i < node; i++)
        earlier += oq_is_stream(&graph->nodes[i]);
    bool kept = bench->settings->second_order && oq_is_stream(&graph->nodes[node]) && earlier < OQ_INNER_STREAMS;
    return kept ? &bench->inner[earlier] : NULL;
}

oq_status oq_workbench_advance(oq_workbench *bench, double work, oq_error *err) {
    bench->work_done += work;
    return oq_advance(bench->progress, bench->stage, fmin(bench->work_done / bench->work.calibration, 1), err);
}

oq_status oq_workbench_loss(oq_workbench *bench, size_t first, size_t end, double *loss, oq_error *err) {
    double sum = 0;
    for (size_t at = first, count; at < end; at += count) {
        count = oq_runner_batch(&bench->runner, at, end);
        oq_runner_forward(&bench->runner, &bench->quantized, at, count);
        oq_stream_read(&bench->original, at, count, bench->trainer.target);
        OQ_TRY(oq_trainer_add_loss(&bench->trainer, count, &sum, err));
        bench->work_done += (double)count;
    }
    double totals[] = {sum, (double)((end - first) * bench->settings->length)};
    OQ_TRY(oq_team_sum(bench->team, totals, OQ_COUNT(totals), err));
    *loss = totals[0] / totals[1];
    return OQ_OK;
}

#include "lib/calibrate/workbench.h"

#include <stdlib.h>

#include "kernels/sizes.h"
#include "lib/notify.h"

size_t oq_statistics_offset(const oq_workbench *bench, size_t site, bool of_weights) {
    return (2 * site + of_weights) * 3 * bench->runner.n_columns;
}

static size_t statistics_floats(const oq_workbench *bench) {
    return oq_statistics_offset(bench, OQ_MAX_SITES, false);
}

static void lay_out_second_order(oq_workbench *bench, oq_arena *arena) {
    oq_second_order_room *room = &bench->second_order;
    oq_device *device = bench->runner.device;
    size_t tokens = bench->runner.shape.windows * bench->settings->length;
    size_t width = bench->runner.checkpoint->model.architecture.width;
    room->inputs = oq_take(arena, tokens * room->solver.columns, oq_float_size(device->compute_type));
    room->misses = oq_take(arena, tokens * width, oq_float_size(device->compute_type));
    room->input_drift = oq_take(arena, width * width, sizeof(float));
    room->stacked_gram = oq_take(arena, room->stacked_columns * room->stacked_columns, sizeof(float));
    room->solver.memory = oq_take(arena, room->solver.bytes, 1);
}

static size_t lay_out(oq_workbench *bench) {
    oq_runner *runner = &bench->runner;
    oq_arena arena = {bench->memory, 0};
    oq_trainer_lay_out(&bench->trainer, &runner->block, bench->settings->batch,
                       larger(runner->n_parameters, runner->n_adjustments), &arena);
    bench->kept = oq_take(&arena, runner->n_parameters, sizeof(float));
    bench->kept_record = oq_take(&arena, runner->record_bytes, 1);
    bench->statistics = oq_take(&arena, statistics_floats(bench), sizeof(float));
    bench->words = oq_take(&arena, bench->samples->n_training, sizeof(uint32_t));
    bench->polish_start = oq_take(&arena, 1, sizeof *bench->polish_start);
    oq_arena afterwards = arena;
    if (bench->settings->second_order)
        lay_out_second_order(bench, &arena);
    if (bench->settings->learns)
        oq_divergence_lay_out(&bench->divergence, runner->device, runner->checkpoint,
                              bench->settings->batch * bench->settings->length, &afterwards);
    return larger(arena.used, afterwards.used);
}

static oq_status measure_linear(void *context, const oq_node *node, const oq_layer *layer, oq_error *err) {
    (void)err;
    oq_second_order_room *room = context;
    if (node->kind != OQ_NODE_LINEAR)
        return OQ_OK;
    oq_feedback_widen(&room->solver, room->solver.device, node->width, layer->columns, node->copies);
    if (node->n_layers > 1 && !layer->is_expert)
        room->stacked_columns = larger(room->stacked_columns, layer->columns);
    return OQ_OK;
}

static bool fits_host(const oq_workbench *bench, size_t bytes, size_t host_room) {
    return oq_host_bytes(bench->runner.device, bench->need) + bytes <= host_room - host_room / 16;
}

/* The fastest tier, up to `slowest`, that has room beside all that is planned so far; or else the disk. */
static oq_tier take_room(oq_workbench *bench, size_t bytes, oq_tier slowest, size_t host_room) {
    oq_device *device = bench->runner.device;
    if (oq_fits_device(device, bench->need.device + bytes)) {
        bench->need.device += bytes;
        return OQ_ON_DEVICE;
    }
    if (slowest == OQ_ON_DEVICE || !fits_host(bench, bytes, host_room))
        return OQ_ON_DISK;
    bench->need.host += bytes;
    return OQ_ON_HOST;
}

/* Computing a value again is faster than fetching it from a slower tier. */
static oq_tier tier_of_ops(const oq_device *device) {
    return device->is_host ? OQ_ON_HOST : OQ_ON_DEVICE;
}

static oq_status place_frontier(oq_workbench *bench, size_t host_room, oq_error *err) {
    const oq_runner *runner = &bench->runner;
    size_t bytes = 0;
    for (size_t index = 0; index < runner->checkpoint->model.architecture.n_blocks; index++) {
        oq_graph graph;
        OQ_TRY(oq_model_block(&runner->checkpoint->model, index, &graph, err));
        bytes = larger(bytes, oq_frontier_bytes(&graph, runner->shape.length, runner->device->compute_type));
    }
    if (take_room(bench, bench->samples->n_training * bytes, tier_of_ops(runner->device), host_room) != OQ_ON_DISK)
        bench->frontier.values.window_bytes = bytes;
    return OQ_OK;
}

/* A CPU's own memory must not grow with the model's depth, and its disk is cached anyway. */
static void place_polish_state(oq_workbench *bench, oq_tier slowest, size_t host_room) {
    const oq_runner *runner = &bench->runner;
    size_t batch = bench->settings->batch, bytes = oq_plan_polish_state(runner, batch, OQ_ON_DEVICE).bytes;
    oq_tier tier = runner->device->is_host ? OQ_ON_DISK : take_room(bench, bytes, slowest, host_room);
    bench->polish_state = oq_plan_polish_state(runner, batch, tier);
}

/* What travels most often gets the first choice of each tier. */
static oq_status place_stores(oq_workbench *bench, size_t host_room, oq_error *err) {
    const oq_settings *settings = bench->settings;
    size_t for_training = settings->options.aug_loss + (settings->second_order ? OQ_INNER_STREAMS : 0);
    size_t windows =
        2 * (bench->samples->windows.count + oq_held_out(bench)) + for_training * bench->samples->n_training;
    if (settings->polish_steps)
        place_polish_state(bench, OQ_ON_DEVICE, host_room);
    bench->stream_bytes = windows * bench->runner.window_bytes;
    bench->stream_tier = take_room(bench, bench->stream_bytes, OQ_ON_HOST, host_room);
    if (settings->second_order)
        OQ_TRY(place_frontier(bench, host_room, err));
    if (bench->polish_state.tier == OQ_ON_DISK)
        place_polish_state(bench, OQ_ON_HOST, host_room / 2); /* the system cannot take pinned memory back */
    return OQ_OK;
}

static oq_status plan_buffers(oq_workbench *bench, oq_device *device, const oq_checkpoint *checkpoint, size_t windows,
                              oq_error *err) {
    oq_runner *runner = &bench->runner;
    oq_block_shape shape = {windows, bench->settings->length, true, bench->settings->rounding_steps > 0,
                            bench->settings->batch};
    OQ_TRY(oq_runner_plan(runner, device, checkpoint, shape, err));
    bench->need = runner->need;
    bench->need.device += lay_out(bench);
    bench->need.host += (runner->n_parameters + statistics_floats(bench)) * sizeof(float);
    bench->need.host += runner->slab_bytes / 2; /* a layer's mapped pages, or its packed codes */
    bench->need.host += device->is_host ? 0 : runner->record_bytes;
    return OQ_OK;
}

/* The size of a batch decides the order of sums, and the host's memory must change no result. Only a card that is too
 * small for the usual batch gets a smaller one. */
oq_status oq_workbench_plan(oq_workbench *bench, oq_device *device, const oq_checkpoint *checkpoint,
                            const oq_settings *settings, const oq_samples *samples, size_t host_room, oq_error *err) {
    *bench = (oq_workbench){.settings = settings, .samples = samples, .stage = "calibrating"};
    bench->second_order.solver.device = device;
    OQ_TRY(oq_model_each_layer(&checkpoint->model, measure_linear, &bench->second_order, err));
    bench->work = oq_count_work(settings, &checkpoint->model.architecture, samples->n_training, oq_held_out(bench));
    size_t passing = settings->learns ? samples->n_training : oq_held_out(bench);
    size_t windows =
        larger(smaller(oq_forward_windows(device, checkpoint, settings->length), passing), settings->batch);
    windows = smaller(windows, (device->is_host ? 4 : 16) * settings->batch); /* so that --batch-size saves memory */
    OQ_TRY(plan_buffers(bench, device, checkpoint, windows, err));
    while (!device->is_host && windows > settings->batch && !oq_fits_device(device, bench->need.device)) {
        windows = larger(windows / 2, settings->batch);
        bench->is_cramped = true;
        OQ_TRY(plan_buffers(bench, device, checkpoint, windows, err));
    }
    return place_stores(bench, host_room, err);
}

static oq_status open_stream(oq_workbench *bench, oq_stream *stream, size_t windows, oq_error *err) {
    const oq_runner *runner = &bench->runner;
    return oq_stream_open(stream, runner->device, bench->stream_tier, bench->directory, windows, runner->window_bytes,
                          err);
}

void oq_workbench_copy(const oq_workbench *bench, const oq_stream *from, size_t first, const oq_stream *to,
                       size_t place, size_t windows) {
    for (size_t done = 0, count; done < windows; done += count) {
        count = oq_runner_batch(&bench->runner, done, windows);
        oq_stream_read(from, first + done, count, bench->trainer.target);
        oq_stream_write(to, place + done, count, bench->trainer.target);
    }
}

static oq_status open_streams(oq_workbench *bench, oq_error *err) {
    oq_windows windows = bench->samples->windows;
    size_t training = bench->samples->n_training;
    OQ_TRY(open_stream(bench, &bench->original, windows.count, err));
    OQ_TRY(open_stream(bench, &bench->quantized, windows.count, err));
    OQ_TRY(open_stream(bench, &bench->plain, oq_held_out(bench), err));
    OQ_TRY(open_stream(bench, &bench->judged, oq_held_out(bench), err));
    for (size_t i = 0; bench->settings->second_order && i < OQ_INNER_STREAMS; i++)
        OQ_TRY(open_stream(bench, &bench->inner[i], training, err));
    if (bench->settings->options.aug_loss)
        OQ_TRY(open_stream(bench, &bench->blended, training, err));
    oq_stream *frontier = &bench->frontier.values;
    if (frontier->window_bytes)
        OQ_TRY(oq_stream_open(frontier, bench->runner.device, tier_of_ops(bench->runner.device), NULL, training,
                              frontier->window_bytes, err));
    OQ_TRY(oq_embed(&bench->runner, windows, &bench->original, err));
    oq_workbench_copy(bench, &bench->original, 0, &bench->quantized, 0, windows.count);
    oq_workbench_copy(bench, &bench->original, training, &bench->plain, 0, oq_held_out(bench));
    return OQ_OK;
}

/* Some systems pin far less memory than they have. */
static oq_status open_polish_state(oq_workbench *bench, oq_error *err) {
    oq_polish_state *state = &bench->polish_state;
    oq_status status = oq_open_polish_state(state, bench->runner.device, bench->directory, err);
    if (status != OQ_ERR_MEMORY || state->tier != OQ_ON_HOST)
        return status;
    *state = oq_plan_polish_state(&bench->runner, bench->settings->batch, OQ_ON_DISK);
    return oq_open_polish_state(state, bench->runner.device, bench->directory, err);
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
    bench->expert_starts = calloc(model->n_blocks * (runner->extents.experts + 1), sizeof(uint32_t));
    bench->second_order.solver.host = malloc(oq_feedback_host_bytes(&bench->second_order.solver));
    if (!bench->second_order.solver.host || !bench->host_parameters || !bench->host_statistics ||
        !bench->host_vectors || !bench->host_words || !bench->order || !bench->starved || !bench->expert_starts)
        return OQ_NO_MEMORY(err);
    OQ_TRY(oq_runner_open(runner, err));
    OQ_TRY(device->ops->allocate(device, OQ_DEVICE_MEMORY, lay_out(bench), &bench->memory, err));
    lay_out(bench);
    OQ_TRY(open_streams(bench, err));
    return bench->settings->polish_steps ? open_polish_state(bench, err) : OQ_OK;
}

static void close_block_streams(oq_workbench *bench) {
    for (size_t i = 0; i < OQ_INNER_STREAMS; i++)
        oq_store_close(&bench->inner[i].store);
    oq_store_close(&bench->judged.store);
    oq_store_close(&bench->blended.store);
    oq_store_close(&bench->frontier.values.store);
}

void oq_workbench_leave_blocks(oq_workbench *bench) {
    close_block_streams(bench);
    oq_divergence_load(&bench->divergence);
}

void oq_workbench_close(oq_workbench *bench) {
    oq_device *device = bench->runner.device;
    oq_runner_close(&bench->runner);
    oq_store_close(&bench->polish_state.store);
    oq_store_close(&bench->original.store);
    oq_store_close(&bench->quantized.store);
    oq_store_close(&bench->plain.store);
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
    free(bench->expert_starts);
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
        if (first >= bench->samples->n_training)
            oq_stream_write(&bench->judged, at - bench->samples->n_training, count,
                            oq_block_output(&bench->runner.block));
        oq_stream_read(&bench->original, at, count, bench->trainer.target);
        OQ_TRY(oq_trainer_add_loss(&bench->trainer, count, &sum, err));
        bench->work_done += (double)count;
    }
    double totals[] = {sum, (double)((end - first) * bench->settings->length)};
    OQ_TRY(oq_team_sum(bench->team, totals, OQ_COUNT(totals), err));
    *loss = totals[0] / totals[1];
    return OQ_OK;
}

#include "lib/calibrate/state.h"

#include <stdlib.h>

#include "kernels/sizes.h"

static oq_footprint lay_out(oq_state *state) {
    const oq_settings *settings = state->settings;
    const oq_runner *runner = &state->runner;
    oq_arenas arenas = {{state->memory, 0}, {state->host_memory, 0}};
    state->streams.target = oq_take(&arenas.device, runner->shape.windows, runner->window_bytes);
    state->final_gain = oq_take(&arenas.host, runner->checkpoint->model.architecture.width, sizeof(float));
    oq_statistics_lay_out(&state->statistics, &state->streams, &arenas);
    oq_tuner_lay_out(&state->tuner, &state->streams, (uint64_t)settings->options.seed, &arenas);
    oq_let_start_lay_out(&state->let_start, &state->statistics, &arenas.host);
    if (settings->fisher_tokens)
        oq_fisher_lay_out(&state->fisher, &state->streams, &arenas);
    oq_arena beside_gptq = arenas.device; /* the same memory, for what is never in use while GPTQ is */
    oq_trainer_lay_out_moments(&state->tuner.trainer, &beside_gptq);
    if (settings->second_order)
        oq_gptq_lay_out(&state->gptq, runner, &arenas);
    if (settings->polish_steps)
        oq_polish_lay_out(&state->polish, runner, &beside_gptq, &arenas.host);
    if (settings->learns)
        oq_divergence_lay_out(&state->divergence, runner->device, runner->checkpoint,
                              settings->batch * settings->length, &beside_gptq);
    return (oq_footprint){larger(arenas.device.used, beside_gptq.used), arenas.host.used};
}

static bool fits_host(const oq_state *state, size_t bytes, size_t host_room) {
    return oq_host_bytes(state->runner.device, state->need) + bytes <= host_room - host_room / 16;
}

/* The fastest tier, up to `slowest`, that has room beside all that is planned so far; or else the disk. */
static oq_tier take_room(oq_state *state, size_t bytes, oq_tier slowest, size_t host_room) {
    oq_device *device = state->runner.device;
    if (oq_fits_device(device, state->need.device + bytes)) {
        state->need.device += bytes;
        return OQ_ON_DEVICE;
    }
    if (slowest == OQ_ON_DEVICE || !fits_host(state, bytes, host_room))
        return OQ_ON_DISK;
    state->need.host += bytes;
    return OQ_ON_HOST;
}

static oq_status place_cache(oq_state *state, size_t host_room, oq_error *err) {
    const oq_runner *runner = &state->runner;
    size_t bytes = 0;
    for (size_t index = 0; index < runner->checkpoint->model.architecture.n_blocks; index++) {
        oq_graph graph;
        OQ_TRY(oq_model_block(&runner->checkpoint->model, index, &graph, err));
        bytes = larger(bytes, oq_cache_bytes(&graph, runner->shape.length, runner->device->compute_type));
    }
    if (take_room(state, state->streams.n_training * bytes, oq_cache_tier(runner->device), host_room) != OQ_ON_DISK)
        state->streams.cache.values.window_bytes = bytes;
    return OQ_OK;
}

/* A CPU's own memory must not grow with the model's depth, and its disk is cached anyway. */
static oq_tier take_room_for_all_blocks(oq_state *state, size_t bytes, oq_tier slowest, size_t host_room) {
    return state->runner.device->is_host ? OQ_ON_DISK : take_room(state, bytes, slowest, host_room);
}

static void place_polish(oq_state *state, oq_tier slowest, size_t host_room) {
    oq_polish_plan(&state->polish, &state->streams, OQ_ON_DEVICE);
    oq_tier tier = take_room_for_all_blocks(state, state->polish.bytes, slowest, host_room);
    oq_polish_plan(&state->polish, &state->streams, tier);
}

/* Each byte of these travels once, which does not pay for pinning it. */
static void place_fisher(oq_state *state) {
    oq_fisher *fisher = &state->fisher;
    fisher->inputs_tier =
        take_room_for_all_blocks(state, oq_fisher_input_bytes(fisher, &state->runner), OQ_ON_DEVICE, 0);
    fisher->tier = take_room_for_all_blocks(state, oq_fisher_bytes(fisher, &state->runner), OQ_ON_DEVICE, 0);
    fisher->keeps_originals =
        take_room_for_all_blocks(state, oq_all_originals_bytes(&state->runner), OQ_ON_DEVICE, 0) == OQ_ON_DEVICE;
}

/* What travels most often gets the first choice of each tier. */
static oq_status place_stores(oq_state *state, size_t host_room, oq_error *err) {
    const oq_settings *settings = state->settings;
    if (settings->polish_steps)
        place_polish(state, OQ_ON_DEVICE, host_room);
    state->streams.tier = take_room(state, oq_streams_bytes(&state->streams), OQ_ON_HOST, host_room);
    if (settings->second_order)
        OQ_TRY(place_cache(state, host_room, err));
    if (state->polish.tier == OQ_ON_DISK)
        place_polish(state, OQ_ON_HOST, host_room / 2); /* the system cannot take pinned memory back */
    if (settings->fisher_tokens)
        place_fisher(state);
    return OQ_OK;
}

static oq_status plan_buffers(oq_state *state, oq_device *device, const oq_checkpoint *checkpoint, size_t windows,
                              oq_error *err) {
    oq_runner *runner = &state->runner;
    oq_block_shape shape = {windows, state->settings->length, true,
                            state->settings->rounding_steps || state->settings->polish_code_rate > 0,
                            state->settings->batch};
    OQ_TRY(oq_runner_plan(runner, device, checkpoint, shape, err));
    oq_footprint own = lay_out(state);
    state->need = (oq_footprint){runner->need.device + own.device, runner->need.host + own.host};
    state->need.host += runner->slab_bytes / 2; /* a layer's mapped pages, or its packed codes */
    state->need.host += device->is_host ? 0 : runner->record_bytes;
    return OQ_OK;
}

/* The size of a batch decides the order of sums, and the host's memory must change no result. Only a card that is too
 * small for the usual batch gets a smaller one. */
oq_status oq_state_plan(oq_state *state, oq_device *device, const oq_checkpoint *checkpoint,
                        const oq_settings *settings, const oq_samples *samples, size_t host_room, oq_error *err) {
    size_t training = samples->n_training, held_out = samples->windows.count - training;
    *state = (oq_state){
        .settings = settings,
        .meter = {.label = "calibrating",
                  .work = oq_count_work(settings, &checkpoint->model.architecture, training, held_out)},
        .streams = {.runner = &state->runner,
                    .block = &state->runner.block,
                    .device = device,
                    .meter = &state->meter,
                    .samples = samples,
                    .n_training = training,
                    .n_held_out = held_out,
                    .batch = settings->batch,
                    .has_inner = settings->second_order,
                    .has_blended = settings->options.aug_loss},
    };
    state->polish.moves_codes = settings->polish_code_rate > 0;
    oq_fisher *fisher = settings->fisher_tokens ? &state->fisher : NULL;
    if (fisher)
        OQ_TRY(oq_fisher_plan(fisher, &checkpoint->model, settings, err));
    OQ_TRY(oq_gptq_plan(&state->gptq, &checkpoint->model, device, settings->lwc, fisher, err));
    size_t passing = settings->learns ? training : held_out;
    size_t windows =
        larger(smaller(oq_forward_windows(device, checkpoint, settings->length), passing), settings->batch);
    windows = smaller(windows, (device->is_host ? 4 : 16) * settings->batch); /* so that --batch-size saves memory */
    OQ_TRY(plan_buffers(state, device, checkpoint, windows, err));
    while (!device->is_host && windows > settings->batch && !oq_fits_device(device, state->need.device)) {
        windows = larger(windows / 2, settings->batch);
        state->is_cramped = true;
        OQ_TRY(plan_buffers(state, device, checkpoint, windows, err));
    }
    return place_stores(state, host_room, err);
}

oq_status oq_state_open(oq_state *state, oq_team *team, const char *directory, const oq_progress *progress,
                        oq_error *err) {
    oq_device *device = state->runner.device;
    oq_footprint own = lay_out(state);
    state->directory = directory;
    state->streams.team = team;
    state->meter.progress = progress;
    state->host_memory = calloc(own.host, 1);
    if (!state->host_memory)
        return OQ_NO_MEMORY(err);
    OQ_TRY(device->ops->allocate(device, OQ_DEVICE_MEMORY, own.device, &state->memory, err));
    lay_out(state);
    state->runner.starved = state->statistics.starved;
    OQ_TRY(oq_runner_open(&state->runner, err));
    OQ_TRY(oq_streams_open(&state->streams, directory, err));
    return state->settings->polish_steps ? oq_polish_open(&state->polish, &state->streams, directory, err) : OQ_OK;
}

void oq_state_close(oq_state *state) {
    oq_device *device = state->runner.device;
    oq_runner_close(&state->runner);
    oq_streams_close(&state->streams);
    oq_store_close(&state->polish.store);
    oq_store_close(&state->fisher.store);
    oq_store_close(&state->fisher.originals);
    if (device)
        device->ops->release(device, OQ_DEVICE_MEMORY, state->memory);
    free(state->host_memory);
    *state = (oq_state){0};
}

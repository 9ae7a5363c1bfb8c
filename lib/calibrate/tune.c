#include "lib/calibrate/tune.h"

#include "lib/calibrate/omniquant.h"
#include "lib/calibrate/saved_block.h"
#include "lib/calibrate/second_order.h"
#include "lib/calibrate/start.h"
#include "lib/calibrate/targets.h"

static oq_status judge_rtn(oq_tuning *t, oq_error *err) {
    oq_workbench *bench = t->bench;
    oq_start_plain(bench);
    OQ_TRY(oq_judge(t, (oq_weight_mode){.quantize = true}, err));
    t->result->rtn_loss = t->result->loss;
    if (!isfinite(t->result->rtn_loss))
        return OQ_FAIL(err, OQ_ERR_NUMERIC, "block %zu: the model's own activations overflow; %s", bench->runner.index,
                       t->device->compute_type == OQ_F16 ? "run again with --compute-type f32"
                                                         : "check that it works in transformers");
    if (!bench->settings->learns)
        return OQ_OK;
    return oq_advance_stream(bench, &bench->plain, 0, oq_held_out(bench), err);
}

static void record_best_parameters(oq_tuning *t) {
    oq_block_build_weights(t->block, t->best);
    oq_block_encode(t->block, t->block->record);
}

static oq_status try_second_order(oq_tuning *t, oq_error *err) {
    oq_weight_mode unrounded = t->best;
    unrounded.quantize = false;
    unrounded.activations = true;
    oq_block_build_weights(t->block, unrounded);
    t->device->searching = true;
    oq_status status = oq_round_second_order(t->bench, t->target_rms, err);
    t->device->searching = false;
    OQ_TRY(status);
    OQ_TRY(oq_judge(t, (oq_weight_mode){.recorded = true}, err));
    t->result->second_order = t->best.recorded;
    if (!t->result->second_order)
        record_best_parameters(t);
    return OQ_OK;
}

static oq_status learn_rounding(oq_tuning *t, oq_error *err) {
    const oq_settings *settings = t->bench->settings;
    oq_weight_mode mode = {.recorded = true, .adjust = true, .offset = true, .as_stored = true};
    /* Error feedback has already made up for each remainder, so its codes start in the middle of their cells. */
    size_t cleared = t->result->second_order ? t->block->n_adjustments : t->block->n_continuous;
    t->device->ops->clear(t->device, t->block->adjustments, cleared * sizeof(float));
    t->latest_loss = t->result->loss;
    OQ_TRY(oq_train(
        t,
        (oq_schedule){
            mode, settings->rounding_steps, {settings->scaling_rate, settings->rounding_rate}, "learned rounding"},
        err));
    t->result->rounding = t->best.offset;
    if (t->result->rounding)
        t->device->ops->copy(t->device, t->block->record, t->bench->kept_record, t->block->record_bytes);
    return OQ_OK;
}

/* The next block then learns to correct the model that is really shipped. After the last block, as without training,
 * only the held-out windows are ever looked at. */
static oq_status advance_quantized_stream(oq_tuning *t, oq_error *err) {
    oq_workbench *bench = t->bench;
    bool last = bench->runner.index + 1 == bench->runner.checkpoint->model.architecture.n_blocks;
    size_t first = bench->settings->learns && !last ? 0 : bench->samples->n_training;
    oq_block_build_weights(t->block, (oq_weight_mode){.recorded = true});
    return oq_advance_stream(bench, &bench->quantized, first, bench->samples->windows.count, err);
}

/* What is the same whatever the block's weights turn out to be. */
static oq_status begin(oq_tuning *t, oq_shared_targets *shared, oq_error *err) {
    oq_target_facts facts;
    OQ_TRY(oq_compute_targets(t->bench, shared, &facts, err));
    *t->result = (oq_block_result){.loss = INFINITY, .experts = facts.experts, .trouble = oq_find_trouble(t->bench)};
    t->target_rms = facts.rms;
    OQ_TRY(oq_runner_prefetch(&t->bench->runner, err));
    return judge_rtn(t, err);
}

oq_status oq_replay_block(oq_workbench *bench, oq_shared_targets *shared, oq_error *err) {
    oq_block_result result;
    oq_tuning t = {.bench = bench, .block = &bench->runner.block, .device = bench->runner.device, .result = &result};
    double done = bench->work_done;
    OQ_TRY(begin(&t, shared, err));
    OQ_TRY(oq_load_saved_record(bench->directory, bench->runner.index, t.device, t.block->record, t.block->record_bytes,
                                err));
    OQ_TRY(advance_quantized_stream(&t, err));
    bench->work.calibration -= bench->work.block - (bench->work_done - done);
    return OQ_OK;
}

oq_status oq_tune_block(oq_workbench *bench, oq_shared_targets *shared, oq_block_result *result, oq_error *err) {
    oq_tuning t = {.bench = bench, .block = &bench->runner.block, .device = bench->runner.device, .result = result};
    /* The gaps between a record's parts are saved too, and must not change its checksum. */
    t.device->ops->clear(t.device, t.block->record, t.block->record_bytes);
    t.device->ops->clear(t.device, bench->kept_record, t.block->record_bytes);
    OQ_TRY(begin(&t, shared, err));
    OQ_TRY(oq_learn_lwc_and_let(&t, err));
    result->lwc = t.best.clip;
    result->let = t.best.transform;
    record_best_parameters(&t);
    if (bench->settings->second_order)
        OQ_TRY(try_second_order(&t, err));
    if (bench->settings->rounding_steps)
        OQ_TRY(learn_rounding(&t, err));
    /* Ranks on different processors may have drifted apart in the last place. */
    OQ_TRY(oq_team_copy_from(bench->team, t.device, 0, t.block->record, t.block->record_bytes, err));
    return advance_quantized_stream(&t, err);
}

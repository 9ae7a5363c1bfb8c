#include "lib/calibrate/train/tuner.h"

#include <assert.h>

#include "kernels/sizes.h"
#include "lib/calibrate/train/fold.h"
#include "lib/notify.h"

void oq_tuner_lay_out(oq_tuner *t, oq_streams *streams, uint64_t seed, oq_arenas *arenas) {
    const oq_runner *runner = streams->runner;
    t->streams = streams;
    oq_trainer_lay_out(&t->trainer, streams->block, streams->target, streams->batch,
                       larger(runner->n_parameters, runner->n_adjustments), &arenas->device);
    oq_loader_lay_out(&t->loader, streams, seed, arenas);
    t->best.parameters = oq_take(&arenas->device, runner->n_parameters, sizeof(float));
    t->best.record = oq_take(&arenas->device, runner->record_bytes, 1);
    t->gains = oq_take(&arenas->host, 2 * runner->checkpoint->model.architecture.width, sizeof(float));
}

oq_status oq_mean_loss(oq_tuner *t, size_t first, size_t end, oq_precision precision, double *loss, oq_error *err) {
    const oq_streams *s = t->streams;
    double sum = 0;
    for (size_t at = first, count; at < end; at += count) {
        count = oq_runner_batch(s->runner, at, end);
        oq_runner_forward(s->runner, &s->quantized, at, count, precision);
        if (first >= s->n_training)
            oq_stream_write(&s->judged, at - s->n_training, count, oq_block_output(s->block));
        oq_stream_read(&s->original, at, count, s->target);
        OQ_TRY(oq_trainer_add_loss(&t->trainer, count, &sum, err));
        s->meter->done += (double)count;
    }
    double totals[] = {sum, (double)((end - first) * s->block->shape.length)};
    OQ_TRY(oq_sum_over_ranks(s->team, totals, OQ_COUNT(totals), err));
    *loss = totals[0] / totals[1];
    return OQ_OK;
}

/* Unlike bf16, integers of 16 bits are far finer than any grid, and so can judge too. */
oq_status oq_held_out_loss(oq_tuner *t, double *loss, oq_error *err) {
    const oq_streams *s = t->streams;
    oq_precision precision = s->device->shortcut == OQ_INT16_IN_SEARCHES ? OQ_FAST : OQ_EXACT;
    return oq_mean_loss(t, s->n_training, s->n_training + s->n_held_out, precision, loss, err);
}

oq_status oq_judge(oq_tuner *t, oq_weight_mode mode, oq_transforms transforms, oq_error *err) {
    oq_block *block = t->streams->block;
    assert(mode >= OQ_AS_STORED);
    if (transforms & OQ_LET)
        OQ_TRY(oq_snap_scales(block, t->gains, err));
    oq_block_build_weights(block, mode, transforms);
    OQ_TRY(oq_held_out_loss(t, &t->latest_loss, err));
    if (!(t->latest_loss < t->result.loss))
        return OQ_OK;
    t->result.loss = t->latest_loss;
    t->best.mode = mode;
    t->best.transforms = transforms;
    if (mode > OQ_RECORDED)
        oq_block_encode(block, t->best.record);
    if (transforms)
        block->device->ops->copy(block->device, t->best.parameters, block->parameters,
                                 block->n_parameters * sizeof(float));
    return OQ_OK;
}

void oq_record_best(oq_tuner *t) {
    oq_block *block = t->streams->block;
    if (t->best.mode > OQ_RECORDED) {
        block->device->ops->copy(block->device, block->record, t->best.record, block->record_bytes);
    } else if (t->best.mode == OQ_AS_STORED) {
        oq_block_build_weights(block, OQ_AS_STORED, t->best.transforms);
        oq_block_encode(block, block->record);
    }
}

static oq_status count_steps(oq_tuner *t, const char *name, double first_loss, oq_error *err) {
    const oq_streams *s = t->streams;
    oq_optimizer_state state;
    OQ_TRY(s->device->ops->download(s->device, &state, t->trainer.state, sizeof state, err));
    t->result.steps += state.steps;
    t->result.skipped_steps += state.skipped_steps;
    if (!(t->latest_loss <= 2 * first_loss) || state.skipped_steps > state.steps)
        oq_note(s->meter->progress,
                "note: in block %zu, %s diverged after %u good steps, so the best earlier state stands; "
                "try lower learning rates",
                s->runner->index, name, state.steps);
    return OQ_OK;
}

static oq_status take_step(oq_tuner *t, const oq_schedule *schedule, double left, oq_error *err) {
    const oq_streams *s = t->streams;
    const oq_loader *batch = &t->loader;
    oq_read_batch(batch, &s->quantized, oq_block_input(s->block));
    oq_read_batch(batch, s->has_blended ? &s->blended : &s->original, s->target);
    oq_block_build_weights(s->block, schedule->mode, schedule->transforms);
    oq_trainer_forward(&t->trainer, batch->count, schedule->local && batch->all ? batch->count : batch->all, OQ_FAST);
    oq_block_backward(s->block, batch->count, OQ_FAST, false);
    if (!schedule->local)
        OQ_TRY(oq_trainer_sum(&t->trainer, s->team, err));
    oq_trainer_update(&t->trainer, (float)(schedule->rates[0] * left), (float)(schedule->rates[1] * left));
    return oq_meter_add(s->meter, OQ_TRAINING_PASSES * (double)batch->count, err);
}

/* Training that has run off to infinity cannot come back, so it ends there; the best state so far is safe. */
oq_status oq_train(oq_tuner *t, oq_schedule schedule, oq_error *err) {
    bool recorded = oq_is_recorded(schedule.mode);
    double first_loss = t->latest_loss;
    oq_loader_start(&t->loader, t->streams->runner->index, recorded ? OQ_SERIES_ROUNDING : OQ_SERIES_OMNIQUANT);
    oq_trainer_reset(&t->trainer, t->result.rtn_loss, t->target_rms);
    for (size_t step = 0; step < schedule.steps && isfinite(t->latest_loss); step++) {
        OQ_TRY(oq_next_batch(&t->loader, err));
        OQ_TRY(take_step(t, &schedule, 1 - (double)step / (double)schedule.steps, err));
        bool is_last = step + 1 == schedule.steps;
        if (is_last && schedule.local)
            OQ_TRY(oq_trainer_average(&t->trainer, t->streams->team, err));
        if (is_last || (oq_batch_ends_epoch(&t->loader) && !schedule.local))
            OQ_TRY(oq_judge(t, recorded ? schedule.mode : OQ_AS_STORED, schedule.transforms, err));
    }
    return count_steps(t, schedule.name, first_loss, err);
}

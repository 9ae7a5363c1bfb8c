#include "lib/calibrate/training.h"

#include "lib/calibrate/fold.h"
#include "lib/notify.h"

/* Unlike bf16, integers of 16 bits are far finer than any grid, and so can judge too. */
oq_status oq_held_out_loss(oq_workbench *bench, double *loss, oq_error *err) {
    oq_device *device = bench->runner.device;
    device->searching = device->shortcut == OQ_INT16_IN_SEARCHES;
    oq_status status = oq_workbench_loss(bench, bench->samples->n_training, bench->samples->windows.count, loss, err);
    device->searching = false;
    return status;
}

oq_status oq_judge(oq_tuning *t, oq_weight_mode mode, oq_error *err) {
    oq_workbench *bench = t->bench;
    mode.as_stored = true;
    if (mode.transform)
        OQ_TRY(oq_snap_scales(bench, err));
    oq_block_build_weights(t->block, mode);
    OQ_TRY(oq_held_out_loss(bench, &t->latest_loss, err));
    if (!(t->latest_loss < t->result->loss))
        return OQ_OK;
    t->result->loss = t->latest_loss;
    t->best = mode;
    if (mode.recorded)
        oq_block_encode(t->block, bench->kept_record);
    else
        t->device->ops->copy(t->device, bench->kept, t->block->parameters, t->block->n_parameters * sizeof(float));
    return OQ_OK;
}

static oq_status count_steps(oq_tuning *t, const char *name, double first_loss, oq_error *err) {
    oq_optimizer_state state;
    OQ_TRY(t->device->ops->download(t->device, &state, t->bench->trainer.state, sizeof state, err));
    t->result->steps += state.steps;
    t->result->skipped_steps += state.skipped_steps;
    if (!(t->latest_loss <= 2 * first_loss) || state.skipped_steps > state.steps)
        oq_note(t->bench->progress,
                "note: in block %zu, %s diverged after %u good steps, so the best earlier state stands; "
                "try lower learning rates",
                t->bench->runner.index, name, state.steps);
    return OQ_OK;
}

/* Training that has run off to infinity cannot come back, so it ends there; the best state so far is safe. */
oq_status oq_train(oq_tuning *t, oq_schedule schedule, oq_error *err) {
    oq_workbench *bench = t->bench;
    oq_batches batches =
        oq_batches_for(bench, bench->runner.index, schedule.mode.recorded ? OQ_SERIES_ROUNDING : OQ_SERIES_OMNIQUANT);
    double first_loss = t->latest_loss;
    oq_trainer_reset(&bench->trainer, t->result->rtn_loss, t->target_rms);
    for (size_t step = 0; step < schedule.steps && isfinite(t->latest_loss); step++) {
        OQ_TRY(oq_next_batch(&batches, err));
        oq_read_batch(&batches, &bench->quantized, oq_block_input(t->block));
        oq_read_batch(&batches, bench->settings->options.aug_loss ? &bench->blended : &bench->original,
                      bench->trainer.target);
        double left = 1 - (double)step / (double)schedule.steps;
        t->device->searching = true;
        oq_trainer_gradient(&bench->trainer, schedule.mode, batches.count,
                            schedule.apart && batches.all ? batches.count : batches.all);
        t->device->searching = false;
        if (!schedule.apart)
            OQ_TRY(oq_trainer_sum(&bench->trainer, bench->team, err));
        oq_trainer_update(&bench->trainer, (float)(schedule.rates[0] * left), (float)(schedule.rates[1] * left));
        OQ_TRY(oq_workbench_advance(bench, OQ_TRAINING_PASSES * (double)batches.count, err));
        bool is_last = step + 1 == schedule.steps;
        if (is_last && schedule.apart)
            OQ_TRY(oq_trainer_average(&bench->trainer, bench->team, err));
        if (is_last || (oq_batch_ends_epoch(&batches) && !schedule.apart))
            OQ_TRY(oq_judge(t, schedule.mode, err));
    }
    return count_steps(t, schedule.name, first_loss, err);
}

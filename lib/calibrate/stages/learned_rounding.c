#include "lib/calibrate/stages/learned_rounding.h"

oq_status oq_learn_rounding(oq_tuner *t, const oq_settings *settings, oq_error *err) {
    const oq_streams *s = t->streams;
    /* GPTQ has already made up for each remainder, so its codes start in the middle of their cells. */
    size_t cleared = t->result.second_order ? s->block->n_adjustments : s->block->n_continuous;
    s->device->ops->clear(s->device, s->block->adjustments, cleared * sizeof(float));
    s->device->ops->clear(s->device, t->best.record, s->block->record_bytes); /* its gaps are saved too */
    t->latest_loss = t->result.loss;
    /* Summing a gradient for each weight would take a GPU longer than the step. The mean of several results has less
     * noise than each, which leaves room for higher rates. */
    bool local = s->team && s->team->is_linked;
    double bolder = local ? fmin(sqrt((double)settings->ranks), 2) : 1;
    oq_schedule schedule = {.name = "learned rounding",
                            .mode = OQ_REROUNDED,
                            .steps = settings->rounding_steps,
                            .rates = {bolder * settings->scaling_rate, bolder * settings->rounding_rate},
                            .local = local};
    OQ_TRY(oq_train(t, schedule, err));
    t->result.rounding = t->best.mode == OQ_REROUNDED;
    if (t->result.rounding)
        oq_record_best(t);
    return OQ_OK;
}

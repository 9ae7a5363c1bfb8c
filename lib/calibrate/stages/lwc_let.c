#include "lib/calibrate/stages/lwc_let.h"

#include "kernels/device.h"
#include "lib/calibrate/train/fold.h"
#include "lib/notify.h"

static oq_transforms with_lwc(const oq_settings *settings, oq_transforms let) {
    return let | (settings->lwc ? OQ_LWC : OQ_PLAIN);
}

static oq_status start_lwc(oq_tuner *t, const oq_let_start *start, const oq_settings *settings, oq_error *err) {
    oq_start_plain(start, settings);
    return oq_judge(t, OQ_AS_STORED, OQ_LWC, err);
}

static oq_status train(oq_tuner *t, const oq_settings *settings, oq_transforms let, oq_error *err) {
    oq_schedule schedule = {.name = let ? "training with LET" : "training without LET",
                            .mode = OQ_FAKE_QUANT,
                            .transforms = with_lwc(settings, let),
                            .steps = settings->first_steps,
                            .rates = {settings->lwc_rate, settings->let_rate}};
    return oq_train(t, schedule, err);
}

static void restore_best(const oq_tuner *t) {
    const oq_streams *s = t->streams;
    if (t->best.transforms)
        s->device->ops->copy(s->device, s->block->parameters, t->best.parameters,
                             s->block->n_parameters * sizeof(float));
}

static void fall_back_on_rtn(oq_tuner *t) {
    t->best.transforms = OQ_PLAIN;
    t->result.loss = t->result.rtn_loss;
}

/* In f32 a mismatch means a wrong fold, and ends the run. In 16 bits it may be rounding noise that sharp attention has
 * amplified; the two cannot be told apart, so the block does without LET. */
static oq_status verify_let(oq_tuner *t, bool *dropped, oq_error *err) {
    restore_best(t);
    oq_status status = oq_check_equivalence(t->streams, &t->trainer, &t->result.drift, err);
    *dropped = status == OQ_ERR_NUMERIC && oq_product_type(t->streams->device) != OQ_F32;
    if (!*dropped)
        return status;
    oq_note(t->streams->meter->progress,
            "note: block %zu does without LET, whose fold cannot be verified in %s; --compute-type f32 can",
            t->streams->runner->index, oq_compute_type_name(t->streams->device));
    fall_back_on_rtn(t);
    t->result.drift = 0;
    return OQ_OK;
}

/* With learned positions, scales that gain little before GPTQ cost more than that after it, at positions
 * which the held-out windows do not reach. Real outliers gain far more. */
static double needed_share(const oq_settings *settings) {
    return settings->spreads_positions && settings->second_order && !settings->scheme.activations.bits ? 0.8 : 1;
}

/* Starts LET. Where only one of the two is to train, it is the one with the better start. */
static oq_status start_let(oq_tuner *t, const oq_let_start *start, const oq_settings *settings, bool *worth_training,
                           oq_error *err) {
    bool contested = settings->lwc && !settings->let_required && !settings->trains_both;
    if (contested)
        OQ_TRY(start_lwc(t, start, settings, err));
    double without = t->latest_loss;
    OQ_TRY(oq_start_transformed(start, t, settings, err));
    OQ_TRY(oq_judge(t, OQ_AS_STORED, with_lwc(settings, OQ_LET), err));
    *worth_training = !contested || t->latest_loss < needed_share(settings) * without;
    if (!*worth_training && t->best.transforms & OQ_LET)
        fall_back_on_rtn(t);
    return OQ_OK;
}

oq_status oq_learn_lwc_and_let(oq_tuner *t, const oq_let_start *start, const oq_settings *settings, oq_error *err) {
    bool with_let = false, dropped = false;
    if (settings->let)
        OQ_TRY(start_let(t, start, settings, &with_let, err));
    if (with_let)
        OQ_TRY(train(t, settings, OQ_LET, err));
    /* GPTQ will search for the grids, so a clipping that loses to plain rounding must not take LET with it. */
    if (with_let && settings->lwc && settings->second_order && !t->best.transforms)
        OQ_TRY(oq_judge(t, OQ_AS_STORED, OQ_LET, err));
    if (t->best.transforms & OQ_LET)
        OQ_TRY(verify_let(t, &dropped, err));
    if (settings->lwc && (settings->trains_both || !with_let || dropped)) {
        OQ_TRY(start_lwc(t, start, settings, err));
        OQ_TRY(train(t, settings, OQ_PLAIN, err));
    }
    t->result.lwc = t->best.transforms & OQ_LWC;
    t->result.let = t->best.transforms & OQ_LET;
    restore_best(t);
    oq_record_best(t);
    return OQ_OK;
}

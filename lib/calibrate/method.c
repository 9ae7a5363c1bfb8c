#include "lib/calibrate/method.h"

#include "lib/calibrate/stages/learned_rounding.h"
#include "lib/calibrate/stages/lwc_let.h"
#include "lib/calibrate/stages/peaks.h"
#include "lib/calibrate/stages/propagate.h"
#include "lib/calibrate/stages/rtn.h"
#include "lib/calibrate/stages/tables.h"
#include "lib/calibrate/stages/targets.h"
#include "lib/calibrate/storage/saved_block.h"
#include "lib/notify.h"
#include "lib/run/embedding.h"

/* Runs a stage if it applies, and charges its time to it. */
#define STAGE(name, applies, call) OQ_TRY((applies) ? (oq_enter_stage(timing, OQ_STAGE_##name), (call)) : OQ_OK)

oq_status oq_survey_model(oq_state *state, oq_timing *timing, oq_error *err) {
    STAGE(FISHER, state->settings->fisher_tokens,
          oq_measure_fisher(&state->fisher, &state->streams, &state->divergence, state->directory, err));
    return OQ_OK;
}

oq_status oq_calibrate_block(oq_state *state, oq_shared_targets *shared, bool is_saved, oq_timing *timing,
                             oq_error *err) {
    const oq_settings *settings = state->settings;
    oq_statistics *stats = &state->statistics;
    oq_tuner *tuner = &state->tuner;
    oq_block *block = &state->runner.block;
    double done = state->meter.done;
    OQ_TRY(oq_runner_read_ahead(&state->runner, err));

    STAGE(TARGETS, true, oq_compute_targets(&state->streams, stats, shared, settings->learns, err));
    STAGE(RTN, true, oq_round_to_nearest(tuner, stats->output_rms, settings->learns, err));
    STAGE(LWC_AND_LET, !is_saved && settings->learns, oq_learn_lwc_and_let(tuner, &state->let_start, settings, err));
    STAGE(GPTQ, !is_saved && settings->second_order, oq_round_with_gptq(&state->gptq, tuner, err));
    STAGE(ROUNDING, !is_saved && settings->rounding_steps, oq_learn_rounding(tuner, settings, err));
    STAGE(READING, is_saved,
          oq_load_saved_record(state->directory, state->runner.index, block->device, block->record, block->record_bytes,
                               err));
    STAGE(PROPAGATE, true, oq_propagate(tuner, settings, err));

    oq_keep_record(&state->polish, &state->runner);
    if (is_saved) /* the progress bar leaves out what was skipped */
        state->meter.work.calibration -= state->meter.work.block - (state->meter.done - done);
    return OQ_OK;
}

oq_status oq_calibrate_whole(oq_state *state, const oq_resume *resume, oq_verdict *verdict, oq_timing *timing,
                             oq_error *err) {
    const oq_settings *settings = state->settings;
    const oq_divergence *kl = &state->divergence;
    const oq_polish *polish = &state->polish;
    *verdict = (oq_verdict){.kl = {NAN, NAN, NAN}, .kept = OQ_BLOCKWISE_MODEL};

    oq_store_close(&state->fisher.store);
    STAGE(COMPARING, settings->learns, oq_compare_with_rtn(&state->streams, kl, verdict, err));
    STAGE(TARGETS, settings->fresh_windows, oq_compute_fresh_targets(&state->streams, state->directory, err));
    STAGE(POLISHING, settings->polish_steps,
          oq_polish_model(polish, &state->tuner, kl, settings, resume, &verdict->polish_steps, err));
    STAGE(COMPARING, settings->polish_steps, oq_compare_polished(&state->streams, kl, polish, verdict, err));
    return OQ_OK;
}

static oq_status build_block(oq_state *state, oq_candidate_model model, size_t index, oq_error *err) {
    oq_runner *runner = &state->runner;
    oq_block *block = &runner->block;
    if (model == OQ_POLISHED_MODEL)
        return oq_build_polished_block(&state->polish, runner, index, err);
    if (model == OQ_RTN_MODEL) {
        OQ_TRY(oq_runner_select(runner, index, err));
    } else {
        OQ_TRY(oq_runner_select_shape(runner, index, err));
        OQ_TRY(oq_load_saved_record(state->directory, index, block->device, block->record, block->record_bytes, err));
    }
    oq_block_build_weights(block, model == OQ_RTN_MODEL ? OQ_AS_STORED : OQ_RECORDED, OQ_PLAIN);
    return OQ_OK;
}

oq_status oq_write_static_scales(oq_state *state, oq_candidate_model model, oq_block_writer *writer, oq_error *err) {
    oq_streams *s = &state->streams;
    OQ_TRY(oq_ranks_agree(s->team, oq_block_writer_wait(writer, err), err)); /* all read the saved blocks */
    OQ_TRY(oq_embed(s->runner, s->samples->windows, &s->quantized, err));
    for (size_t index = 0; index < s->runner->checkpoint->model.architecture.n_blocks; index++) {
        OQ_TRY(build_block(state, model, index, err));
        OQ_TRY(oq_measure_peaks(s, &state->statistics, &state->settings->scheme, writer->export, err));
    }
    return OQ_OK;
}

static oq_status revise_blocks(oq_state *state, oq_candidate_model model, oq_block_writer *writer, oq_error *err) {
    oq_runner *runner = &state->runner;
    size_t blocks = runner->checkpoint->model.architecture.n_blocks;
    writer->export->writer.revises = true;
    for (size_t index = 0; index < blocks; index++) {
        OQ_TRY(oq_advance(state->meter.progress, "writing", (double)index / (double)blocks, err));
        OQ_TRY(build_block(state, model, index, err));
        oq_block_encode(&runner->block, state->tuner.best.record);
        OQ_TRY(oq_block_writer_send(writer, &runner->block, state->tuner.best.record, NULL, err));
    }
    OQ_TRY(oq_block_writer_wait(writer, err));
    writer->export->writer.revises = false;
    return OQ_OK;
}

oq_status oq_write_model(oq_state *state, oq_candidate_model model, oq_block_writer *writer, oq_error *err) {
    const oq_head *head = &state->divergence.quantized;
    bool has_new_gain = model == OQ_POLISHED_MODEL && head->gain;
    bool calibrated = model != OQ_RTN_MODEL && state->settings->second_order;
    OQ_TRY(oq_block_writer_wait(writer, err));
    OQ_TRY(oq_advance(state->meter.progress, "writing", 0, err));
    if (model != OQ_BLOCKWISE_MODEL)
        OQ_TRY(revise_blocks(state, model, writer, err));
    if (has_new_gain) /* before GPTQ takes its memory back */
        OQ_TRY(
            head->device->ops->download(head->device, state->final_gain, head->gain, head->width * sizeof(float), err));
    OQ_TRY(oq_export_tables(&state->streams, calibrated ? &state->gptq : NULL, writer->export, err));
    return oq_export_finish(writer->export, has_new_gain ? state->final_gain : NULL, err);
}

#include "lib/calibrate/widths.h"

#include <stdlib.h>

#include "lib/calibrate/plan/budget.h"
#include "lib/calibrate/prepare.h"
#include "lib/calibrate/stages/sensitivity.h"

static oq_grid probe_grid(const void *context, const oq_layer *layer) {
    (void)layer;
    const oq_scheme *scheme = context;
    return (oq_grid){.bits = OQ_PROBE_BITS,
                     .group_size = scheme->grid.group_size,
                     .symmetric = scheme->grid.symmetric,
                     .scale_type = OQ_F32};
}

/* The stage runs on a state of its own, with fewer windows and finer grids. */
static oq_status measure(oq_job *job, oq_sensitivities *sensitivities, oq_error *err) {
    oq_model *model = &job->source.model, as_it_was = *model;
    size_t ranks = job->settings.ranks, windows = oq_probed_windows(&job->state.streams, ranks);
    oq_settings settings = {.learns = true, .batch = job->settings.batch, .length = job->settings.length};
    oq_samples samples = {.windows = oq_windows_slice(job->samples.windows, 0, windows), .n_training = windows};
    oq_state state = {0};
    *sensitivities = (oq_sensitivities){json_object(), windows * settings.length * ranks};
    model->activations = (oq_activation_grid){0};
    model->grids = NULL;
    oq_status status = oq_model_set_grids(model, (oq_grid_rule){probe_grid, &job->settings.scheme}, err);
    if (status == OQ_OK)
        status = oq_state_plan(&state, job->device, &job->source, &settings, &samples, job->host_room, err);
    state.meter.work.calibration = oq_sensitivity_work(&job->state.streams, ranks);
    state.meter.label = "measuring the layers";
    if (status == OQ_OK)
        status = oq_state_open(&state, job->options->team, job->resume.directory.text, &job->progress, err);
    if (status == OQ_OK)
        status =
            oq_measure_sensitivities(&state.streams, &state.divergence, state.directory, sensitivities->of_layers, err);
    oq_state_close(&state);
    free(model->grids);
    *model = as_it_was;
    return status;
}

static oq_status fit_budget(oq_job *job, oq_error *err) {
    oq_sensitivities sensitivities;
    oq_enter_stage(&job->timing, OQ_STAGE_SENSITIVITY);
    oq_status status = measure(job, &sensitivities, err);
    if (status == OQ_OK)
        status = oq_fit_budget(job->options, &job->source.model, &job->settings, sensitivities, err);
    json_decref(sensitivities.of_layers);
    oq_enter_stage(&job->timing, OQ_STAGE_PREPARING);
    return status;
}

oq_status oq_settle_widths(oq_job *job, oq_error *err) {
    oq_model *model = &job->source.model;
    json_t *earlier = oq_resumed_widths(&job->resume);
    if (job->options->target_bits != OQ_AUTO) {
        if (earlier) {
            json_decref(model->widths);
            model->widths = json_incref(earlier);
            OQ_TRY(oq_assign_grids(model, &job->settings.scheme, err));
        } else {
            OQ_TRY(fit_budget(job, err));
        }
        OQ_TRY(oq_job_plan(job, err));
    }
    return oq_resume_set_widths(&job->resume, model->widths, err);
}

/* The four calls of omniq.h: what each does around the work of its folder. */
#include <locale.h>
#include <stdlib.h>

#include "lib/entries.h"
#include "lib/io/inputs.h"
#include "lib/notify.h"
#include "lib/output/paths.h"

/* Names, files and messages must not follow the caller's locale, with its decimal comma, say. Its callbacks still do.
 */
typedef struct {
    locale_t ours, callers;
    const oq_progress *caller;
    oq_progress progress;
    oq_target target;
    const char *outputs[3];
} call;

static bool advance(void *context, const char *stage, double fraction) {
    const call *c = context;
    uselocale(c->callers);
    bool goes_on = oq_goes_on(c->caller, stage, fraction);
    uselocale(c->ours);
    return goes_on && !oq_inputs_seem_changed();
}

static void note(void *context, const char *line) {
    const call *c = context;
    uselocale(c->callers);
    oq_note(c->caller, "%s", line);
    uselocale(c->ours);
}

/* An output that cannot be resolved is refused later, in its turn. */
static void watch_inputs(call *c, const char *output) {
    oq_error unresolved;
    bool writes = output && oq_target_resolve(output, &c->target, &unresolved) == OQ_OK;
    c->outputs[0] = c->target.path.text;
    c->outputs[1] = c->target.beside.text;
    c->outputs[2] = c->target.report.text;
    oq_inputs_begin(c->outputs, writes ? OQ_COUNT(c->outputs) : 0);
}

static oq_status enter(call *c, const char *output, const oq_progress *caller, char **json, oq_error *err) {
    *json = NULL;
    *c = (call){.ours = newlocale(LC_ALL_MASK, "C", NULL), .caller = caller, .progress = {advance, note, c}};
    if (!c->ours)
        return OQ_NO_MEMORY(err);
    c->callers = uselocale(c->ours);
    watch_inputs(c, output);
    return OQ_OK;
}

static oq_status leave(const call *c, oq_status status, char **json, oq_error *err) {
    status = oq_inputs_explain(status, err);
    if (status != OQ_OK && status != OQ_ERR_PARTIAL) {
        free(*json);
        *json = NULL;
    }
    oq_inputs_end();
    uselocale(c->callers);
    freelocale(c->ours);
    return status;
}

oq_status oq_calibrate(const oq_calibrate_options *options, const oq_progress *progress, char **json, oq_error *err) {
    call c;
    OQ_TRY(enter(&c, options->output, progress, json, err));
    return leave(&c, oq_calibrate_entry(options, &c.progress, json, err), json, err);
}

oq_status oq_eval(const oq_eval_options *options, const oq_progress *progress, char **json, oq_error *err) {
    call c;
    OQ_TRY(enter(&c, NULL, progress, json, err));
    oq_status status = oq_eval_entry(options, &c.progress, json, err);
    return leave(&c, status == OQ_OK ? oq_inputs_check(err) : status, json, err);
}

oq_status oq_export_checkpoint(const oq_export_options *options, const oq_progress *progress, char **json,
                               oq_error *err) {
    call c;
    OQ_TRY(enter(&c, options->output, progress, json, err));
    return leave(&c, oq_export_entry(options, &c.progress, json, err), json, err);
}

oq_status oq_sweep(const oq_sweep_options *options, const oq_progress *progress, char **json, oq_error *err) {
    call c;
    OQ_TRY(enter(&c, options->common ? options->common->output : NULL, progress, json, err));
    return leave(&c, oq_sweep_entry(options, &c.progress, json, err), json, err);
}

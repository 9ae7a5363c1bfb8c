/* Refuses options that are wrong, or that would have no effect. */
#ifndef OQ_CALIBRATE_OPTIONS_H
#define OQ_CALIBRATE_OPTIONS_H

#include "lib/calibrate/settings.h"

oq_status oq_check_model_named(const char *model, oq_error *err);

/* Whatever the model. */
oq_status oq_check_options(const oq_calibrate_options *options, oq_error *err);

/* For a sweep, where an option need only apply to some points. The first gives those that this method or scheme would
 * leave without effect their defaults, and adds the others to the set. The second refuses any that is in no such set.
 */
typedef unsigned oq_option_set;
void oq_drop_unused_options(oq_calibrate_options *options, oq_option_set *applied);
oq_status oq_check_options_apply(const oq_calibrate_options *options, oq_option_set elsewhere, oq_error *err);

/* Once the preset and the text are known. */
oq_status oq_check_schedule(const oq_calibrate_options *options, const oq_settings *settings, size_t training_windows,
                            oq_error *err);

#endif

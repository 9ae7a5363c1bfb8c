/* Refuses a calibration's options: by the table's rules, and by those that take several options, a format or the text.
 */
#ifndef OQ_CALIBRATE_OPTIONS_H
#define OQ_CALIBRATE_OPTIONS_H

#include "lib/calibrate/plan/settings.h"

oq_status oq_check_model_named(const char *model, oq_error *err);

/* Whatever the model. */
oq_status oq_check_options(const oq_calibrate_options *options, oq_error *err);

/* Once the preset and the text are known. */
oq_status oq_check_schedule(const oq_calibrate_options *options, const oq_settings *settings, size_t training_windows,
                            oq_error *err);

#endif

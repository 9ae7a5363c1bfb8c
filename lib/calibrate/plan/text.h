/* Which text a calibration reads, and how many windows of what length it takes from that. */
#ifndef OQ_CALIBRATE_PLAN_TEXT_H
#define OQ_CALIBRATE_PLAN_TEXT_H

#include "lib/calibrate/plan/settings.h"
#include "lib/run/windows.h"

/* Reads --calib, or the built-in text: its long documents too, if its short passages do not fill the windows. */
oq_status oq_read_calibration_text(const oq_calibrate_options *options, const oq_model *model,
                                   const oq_settings *settings, const oq_progress *progress, oq_corpus *corpus,
                                   oq_error *err);

/* Settles `settings->windows` and `settings->length`. */
oq_status oq_choose_windows(const oq_calibrate_options *options, const oq_model *model, const oq_corpus *corpus,
                            const oq_progress *progress, oq_settings *settings, oq_error *err);

#endif

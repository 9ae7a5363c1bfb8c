/* The flags that omniq-calibrate and omniq-sweep have in common. */
#ifndef OQ_TOOLS_CALIBRATION_FLAGS_H
#define OQ_TOOLS_CALIBRATION_FLAGS_H

#include "tools/command.h"

typedef struct {
    oq_calibrate_options options;
    word_list calib, ignore, layer_bits;
    const char *output_dir, *save_dir; /* the reference implementation's spellings of -o */
    flag flags[40];
    size_t n_flags;
} calibration_flags;

/* Starts the options from their defaults. */
void describe_calibration_flags(calibration_flags *args);

/* After parsing: moves what was gathered into the options. */
oq_status settle_calibration_flags(calibration_flags *args, oq_error *err);

/* command_main for a command that takes these flags besides its own. Frees what they have gathered. */
int calibration_main(command cmd, calibration_flags *args, int argc, char **argv);

#endif

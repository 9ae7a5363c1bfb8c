/* sweep_in_locale MODEL TOKENS DIR: a sweep from a program that has set its locale. Prints one half in each callback
 * and at the end. */
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/omniq.h"

static void note(void *context, const char *line) {
    (void)context;
    (void)line;
    printf("%.1f\n", 0.5);
}

static bool advance(void *context, const char *stage, double fraction) {
    (void)fraction;
    note(context, stage);
    return true;
}

int main(int argc, char **argv) {
    if (argc != 4 || !setlocale(LC_ALL, ""))
        return 2;
    oq_calibrate_options common = oq_calibrate_defaults();
    common.model = argv[1];
    common.calib = (const char *const *)&argv[2];
    common.n_calib = 1;
    common.output = argv[3];
    common.device.device = "cpu";
    common.target_bits = 4.5;
    oq_sweep_options options = oq_sweep_defaults();
    options.common = &common;
    char *json;
    oq_error err;
    oq_status status = oq_sweep(&options, &(oq_progress){advance, note, NULL}, &json, &err);
    free(json);
    note(NULL, "");
    if (status != OQ_OK)
        fprintf(stderr, "%s\n", err.message);
    return status != OQ_OK;
}

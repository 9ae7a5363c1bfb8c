/* Quantizes a model to 4 bits through omniq's C interface, and prints the report.
 *
 *     cc calibrate.c $(pkg-config --cflags --libs omniq) -o calibrate
 *     ./calibrate HuggingFaceTB/SmolLM2-135M-Instruct out [TEXT...]
 */
#include <omniq.h>
#include <stdio.h>
#include <stdlib.h>

static void show(void *context, const char *line) {
    fprintf(context, "%s\n", line);
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: %s MODEL OUT [TEXT...]\n", argv[0]);
        return 2;
    }
    oq_calibrate_options options = oq_calibrate_defaults();
    options.model = argv[1];
    options.output = argv[2];
    options.wbits = 4;
    options.calib = (const char *const *)argv + 3;
    options.n_calib = (size_t)argc - 3;

    oq_progress progress = {.note = show, .context = stderr};
    oq_error error;
    char *report;
    if (oq_calibrate(&options, &progress, &report, &error) != OQ_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    fputs(report, stdout);
    free(report);
    return 0;
}

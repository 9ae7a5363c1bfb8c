/* omniq-calibrate */
#include <string.h>

#include "tools/command.h"
#include "tools/commands.h"

static oq_status run(void *options, const oq_progress *progress, char **json, oq_error *err) {
    return oq_calibrate(options, progress, json, err);
}

static void print_change(const char *label, const json_t *report, const char *before, const char *after) {
    printf("%-16s %s -> %s", label, format_bytes(number_at(report, before)).text,
           format_bytes(number_at(report, after)).text);
}

static void print_plan(const json_t *report) {
    const json_t *text = json_object_get(report, "calibration"), *training = json_object_get(report, "training");
    if (number_at(text, "nsamples") > 0)
        printf("training         effort %s: %.0f windows of %.0f tokens, %.0f epochs, batches of %.0f\n",
               text_at(training, "effort"), number_at(text, "nsamples"), number_at(text, "seqlen"),
               number_at(training, "epochs"), number_at(training, "batch_size"));
    double sampled = number_at(training, "sampled_tokens"), fresh = number_at(training, "fresh_tokens");
    if (sampled + fresh > 0)
        printf("sampled text     %.0f tokens for the blocks, and %.0f fresh ones for polishing\n", sampled, fresh);
    const char *type = text_at(report, "compute_type");
    const char *search_type = strcmp(type, text_at(report, "search_type")) == 0 ? "" : text_at(report, "search_type");
    printf("device           %s (%s), %s%s%s\n", text_at(report, "device"), text_at(report, "device_description"), type,
           *search_type ? ", with searches in " : "", search_type);
    if (number_at(report, "device_memory_bytes") > 0)
        printf("device memory    %s, with the activation streams on the %s\n",
               format_bytes(number_at(report, "device_memory_bytes")).text, text_at(report, "streams"));
    printf("peak memory      about %s\n", format_bytes(number_at(report, "peak_memory_bytes")).text);
    if (strcmp(text_at(report, "streams"), "disk") == 0)
        printf("activations      on the output's disk\n");
    printf("time             about %s\n", format_duration(number_at(report, "seconds")).text);
    printf("This was a dry run: nothing was written.\n");
}

static void print_table(const void *context, const json_t *report) {
    const oq_calibrate_options *options = context;
    print_scheme(report);
    print_change("linear layers", report, "original_linear_bytes", "linear_bytes");
    printf(" (%.2f bits a weight)\n", number_at(report, "bits_per_weight"));
    print_change("all weights", report, "original_bytes", "bytes");
    printf("\n");
    if (options->dry_run) {
        print_plan(report);
        return;
    }
    print_scores(json_object_get(report, "eval"));
    printf("time             %s, with %s of memory\n", format_duration(number_at(report, "seconds")).text,
           format_bytes(number_at(report, "peak_memory_bytes")).text);
    print_output(report, options->output);
}

int calibrate_main(int argc, char **argv, const oq_reader *reader) {
    oq_calibrate_options options = oq_calibrate_defaults();
    options.reader = reader;
    const manual about = {
        .name = "omniq-calibrate",
        .summary = "quantize a language model",
        .usage = "MODEL -o OUT [flags]\n\n"
                 "Quantizes MODEL, a Hugging Face model directory or hub name, and writes a packed model to OUT.\n"
                 "After an interruption the same command resumes. Under mpirun or srun, the ranks share the work.",
        .examples = "  omniq-calibrate HuggingFaceTB/SmolLM2-135M-Instruct -o smollm2-int4\n"
                    "  omniq-calibrate ./llama -o llama-int3 --wbits 3 --group-size 64 --calib my-text.txt\n"
                    "  omniq-calibrate ./llama -o llama-Q5_K_M.gguf --dry-run\n",
        .table = describe_flags(OQ_CALIBRATE, &options),
    };
    command cmd = {about, .team = &options.team, .options = &options, .run = run, .print_table = print_table};
    return command_main(&cmd, argc, argv);
}

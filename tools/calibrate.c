/* omniq-calibrate */
#include <stdlib.h>
#include <string.h>

#include "tools/command.h"

typedef struct {
    oq_calibrate_options options;
    word_list calib, ignore;
    const char *output_dir, *save_dir; /* the reference implementation's spellings of -o */
} arguments;

static oq_status take_output(const char **output, const char *other, oq_error *err) {
    if (*output && other && strcmp(*output, other) != 0)
        return OQ_FAIL(
            err, OQ_ERR_INPUT,
            "both %s and %s were given as the output; the model and its report go to one directory, so give one",
            *output, other);
    *output = other ? other : *output;
    return OQ_OK;
}

static oq_status run(void *context, const oq_progress *progress, char **json, oq_error *err) {
    arguments *args = context;
    OQ_TRY(take_output(&args->options.output, args->save_dir, err));
    OQ_TRY(take_output(&args->options.output, args->output_dir, err));
    args->options.calib = args->calib.names;
    args->options.n_calib = args->calib.count;
    args->options.ignore = args->ignore.names;
    args->options.n_ignore = args->ignore.count;
    return oq_calibrate(&args->options, progress, json, err);
}

static void print_change(const char *label, const json_t *report, const char *before, const char *after) {
    printf("%-16s %s -> %s", label, format_bytes(number_at(report, before)).text,
           format_bytes(number_at(report, after)).text);
}

static void print_plan(const json_t *report) {
    const json_t *text = json_object_get(report, "calibration"), *training = json_object_get(report, "training");
    printf("training         effort %s: %.0f windows of %.0f tokens, %.0f epochs, batches of %.0f\n",
           text_at(training, "effort"), number_at(text, "nsamples"), number_at(text, "seqlen"),
           number_at(training, "epochs"), number_at(training, "batch_size"));
    printf("device           %s (%s), %s\n", text_at(report, "device"), text_at(report, "device_description"),
           text_at(report, "compute_type"));
    if (number_at(report, "device_memory_bytes") > 0)
        printf("device memory    %s, with the activation streams on the %s\n",
               format_bytes(number_at(report, "device_memory_bytes")).text, text_at(report, "streams"));
    printf("peak memory      about %s\n", format_bytes(number_at(report, "peak_memory_bytes")).text);
    printf("time             about %s\n", format_duration(number_at(report, "seconds")).text);
    printf("This was a dry run: nothing was written.\n");
}

static void print_table(void *context, const json_t *report) {
    const oq_calibrate_options *options = &((arguments *)context)->options;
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

int main(int argc, char **argv) {
    arguments args = {.options = oq_calibrate_defaults()};
    oq_calibrate_options *o = &args.options;
    const flag flags[] = {
        {"-o", FLAG_TEXT, &o->output, "OUT", "The directory, or the .gguf file, to write (also --output)."},
        {"--overwrite", FLAG_SET, &o->overwrite, NULL, "Replace an earlier output, once the new one is complete."},
        {"--dry-run", FLAG_SET, &o->dry_run, NULL, "Check everything and print the plan; write nothing."},
        {"--wbits", FLAG_INTEGER, &o->wbits, "N", "Bits for each weight, 2 to 8 (default: 4)."},
        {"--group-size", FLAG_GROUP, &o->group_size, "N",
         "Weights that share a scale: N, channel or auto (128, 64 or 32)."},
        {"--symmetric", FLAG_SET, &o->symmetric, NULL, "Fix the zero point at the middle of the grid."},
        {"--abits", FLAG_INTEGER, &o->abits, "N",
         "Bits for the inputs of linear layers, 2 to 8 (default: 16, for float)."},
        {"--quantize-qkv", FLAG_SET, &o->quantize_qkv, NULL,
         "Quantize queries, keys and values too, as the paper does (dense only)."},
        {"--ignore", FLAG_WORDS, &args.ignore, "PATTERN...",
         "Layers to leave in float: down_proj, 'layers.0.*' or 're:REGEX'."},
        {"--format", FLAG_TEXT, &o->format, "NAME",
         "compressed-tensors (the default), gptq (for GPT-2), awq, gguf, mlx or dense."},
        {"--gguf-type", FLAG_TEXT, &o->gguf_type, "TYPE",
         "q4_0, q4_k, q4_k_m, q2_k, q8_0 and so on (default: by --wbits)."},
        {"--max-shard-size", FLAG_BYTES, &o->max_shard_size, "SIZE",
         "Of each safetensors file, such as 2GB (default: 5GB)."},
        {"--method", FLAG_TEXT, &o->method, "NAME",
         "best (the default), omniquant (LWC and LET) or rtn (plain rounding)."},
        {"--effort", FLAG_TEXT, &o->effort, "NAME", "quick, standard, thorough or auto (by device and model size)."},
        {"--calib", FLAG_WORDS, &args.calib, "FILE...",
         "Text (.txt, .jsonl, .json, .csv; also .gz) or ids (.npy) (default: built in)."},
        {"--text-field", FLAG_TEXT, &o->text_field, "KEY", "The field or column with the text (default: by its name)."},
        {"--nsamples", FLAG_INTEGER, &o->nsamples, "N",
         "Windows of text; a sixteenth are held out (default: by effort)."},
        {"--seqlen", FLAG_INTEGER, &o->seqlen, "N", "Tokens in a window (default: by effort)."},
        {"--epochs", FLAG_INTEGER, &o->epochs, "N", "Passes over the windows for LWC and LET (default: by effort)."},
        {"--batch-size", FLAG_INTEGER, &o->batch_size, "N", "Windows in a step (default: by effort)."},
        {"--seed", FLAG_INTEGER, &o->seed, "N", "Picks and orders the windows (default: 2)."},
        {"--lwc", FLAG_ON, &o->lwc, NULL, "Learn weight clipping (the default), or with --no-lwc do not."},
        {"--no-lwc", FLAG_OFF, &o->lwc, NULL, NULL},
        {"--let", FLAG_ON, &o->let, NULL,
         "Learn transformations everywhere; --no-let: nowhere (default: where they help)."},
        {"--no-let", FLAG_OFF, &o->let, NULL, NULL},
        {"--lwc-lr", FLAG_REAL, &o->lwc_lr, "X",
         "Learning rate of LWC; --let-lr X is LET's (default: by the number of steps)."},
        {"--let-lr", FLAG_REAL, &o->let_lr, "X", NULL},
        {"--alpha", FLAG_REAL, &o->alpha, "X", "Start LET as the paper does, with this exponent (default: our own)."},
        {"--aug-loss", FLAG_SET, &o->aug_loss, NULL, "Also match the original block's output on the quantized input."},
        {"--no-second-order", FLAG_OFF, &o->second_order, NULL, "Leave out the rounding with error feedback."},
        {"--rounding-steps", FLAG_INTEGER, &o->rounding_steps, "N",
         "Steps of learned rounding for each block (default: by effort)."},
        {"--rounding-lr", FLAG_REAL, &o->rounding_lr, "X",
         "Its learning rate, in grid steps (default: by the number of steps)."},
        {"--polish-steps", FLAG_INTEGER, &o->polish_steps, "N",
         "Steps that tune the whole model's scales (default: by effort)."},
        {"--revision", FLAG_TEXT, &o->revision, "NAME", "Branch, tag or commit of a MODEL on the hub (default: main)."},
        {"--model", FLAG_TEXT, &o->model, "MODEL", NULL},
        {"--output", FLAG_TEXT, &o->output, "OUT", NULL},
        {"--output-dir", FLAG_TEXT, &args.output_dir, "OUT", NULL},
        {"--save-dir", FLAG_TEXT, &args.save_dir, "OUT", NULL},
    };
    const command calibrate = {
        .name = "omniq-calibrate",
        .usage = "MODEL -o OUT [flags]\n\n"
                 "Quantizes MODEL, a Hugging Face model directory or hub name, and writes a packed model to OUT.",
        .examples = "  omniq-calibrate HuggingFaceTB/SmolLM2-135M-Instruct -o smollm2-int4\n"
                    "  omniq-calibrate ./llama -o llama-int3 --wbits 3 --group-size 64 --calib my-text.txt\n"

                    "  omniq-calibrate ./llama -o llama.gguf --gguf-type q4_k_m --dry-run\n",
        .flags = {flags, OQ_COUNT(flags)},
        .model = &o->model,
        .device = &o->device,
        .context = &args,
        .run = run,
        .print_table = print_table,
    };
    int exit_code = command_main(&calibrate, argc, argv);
    free(args.calib.names);
    free(args.ignore.names);
    return exit_code;
}

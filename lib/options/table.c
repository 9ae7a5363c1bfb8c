#include "lib/options/table.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "lib/options/schemes.h"

/* Training wins next to nothing on FP8. */
const char *oq_method_of(const oq_calibrate_options *options) {
    const oq_named_scheme *scheme = oq_find_scheme(options->scheme);
    bool is_fp8 = scheme && oq_levels_of(scheme->kind) == OQ_FP8_LEVELS;
    return options->method ? options->method : is_fp8 ? "rtn" : "best";
}

bool oq_has_method(const oq_calibrate_options *options, const char *method) {
    return strcmp(oq_method_of(options), method) == 0;
}

/* ---- What leaves an option without effect ---- */

#define WITH(cause) "would have no effect with " cause "; leave one of them out"

static const char *either(const char *first, const char *second) {
    return first ? first : second;
}

static const char *if_rtn(const void *options) {
    const oq_calibrate_options *o = options;
    if (!oq_has_method(o, "rtn"))
        return NULL;
    return o->method
               ? WITH("--method rtn")
               : "would have no effect, since FP8 is plain rounding by default; add --method best, or leave it out";
}

static const char *unless_best(const void *options) {
    return oq_has_method(options, "omniquant") ? WITH("--method omniquant") : if_rtn(options);
}

static const char *without_second_order(const void *options) {
    const oq_calibrate_options *o = options;
    return either(unless_best(o), o->second_order == OQ_OFF ? WITH("--no-second-order") : NULL);
}

static const char *without_polishing(const void *options) {
    const oq_calibrate_options *o = options;
    return either(unless_best(o), o->polish_steps == 0 ? WITH("--polish-steps 0") : NULL);
}

static const char *without_lwc_and_let(const void *options) {
    const oq_calibrate_options *o = options;
    return either(if_rtn(o), o->lwc == OQ_OFF && o->let == OQ_OFF ? WITH("--no-lwc and --no-let") : NULL);
}

static const char *without_epochs(const oq_calibrate_options *o) {
    return either(without_lwc_and_let(o), o->epochs == 0 ? WITH("--epochs 0") : NULL);
}

static const char *without_let(const void *options) {
    const oq_calibrate_options *o = options;
    return either(if_rtn(o), o->let == OQ_OFF ? WITH("--no-let") : NULL);
}

static const char *without_let_steps(const void *options) {
    return either(without_epochs(options), without_let(options));
}

static const char *without_lwc_steps(const void *options) {
    const oq_calibrate_options *o = options;
    return either(without_epochs(o), o->lwc == OQ_OFF ? WITH("--no-lwc") : NULL);
}

static const char *without_rounding_steps(const void *options) {
    const oq_calibrate_options *o = options;
    return either(unless_best(o), o->rounding_steps == 0 ? WITH("--rounding-steps 0") : NULL);
}

static const char *without_any_steps(const void *options) {
    return without_rounding_steps(options) ? without_epochs(options) : NULL;
}

static const char *without_abits(const void *options) {
    const oq_calibrate_options *o = options;
    return !oq_has_abits(o) ? "would have no effect with --abits 16; leave it out, or use --abits 8" : NULL;
}

static const char *without_calib(const void *options) {
    const oq_calibrate_options *o = options;
    return o->n_calib ? NULL : "would have no effect on the built-in text; add --calib FILE, or leave it out";
}

static const char *without_text(const void *options) {
    const oq_sweep_options *o = options;
    return o->text.count ? NULL : "would have no effect without --text; add that, or leave it out";
}

static const char *with_prompt(const void *options) {
    const oq_eval_options *o = options;
    return o->prompt ? "is for scoring, and would have no effect with --prompt; give one or the other" : NULL;
}

static const char *without_prompt(const void *options) {
    return with_prompt(options) ? NULL : "would have no effect without --prompt; give that, or leave it out";
}

/* ---- The rows ---- */

/* clang-format off */
#define CALIBRATE(field) .place[OQ_CALIBRATE] = (1 + offsetof(oq_calibrate_options, field))
#define EVAL(field) .place[OQ_EVAL] = (1 + offsetof(oq_eval_options, field))
#define EXPORT(field) .place[OQ_EXPORT] = (1 + offsetof(oq_export_options, field))
#define SWEEP(field) .place[OQ_SWEEP] = (1 + offsetof(oq_sweep_options, field))
#define WORDS(...) (const char *const[]){__VA_ARGS__, NULL}
#define MANY (1 << 20)
#define RANGE(lowest, highest) .range = {(lowest), (highest), NULL, 0}
#define RATE .range = {DBL_TRUE_MIN, 1e6, "above 0 and at most 1e6", 0}
#define FORMATS WORDS("compressed-tensors", "gptq", "awq", "gguf", "mlx", "dense")

/* The peers are AutoRound, llm-compressor, GPTQModel, mlx-lm, llama.cpp and OmniQuant. Each help fits on one screen,
 * so some lines cover a neighbour. The report takes the scheme's keys from the exporter, which knows what it wrote. */
const oq_option_row oq_option_table[] = {
    {"--model", OQ_TAKES_TEXT, "MODEL",
        CALIBRATE(model), EVAL(model), EXPORT(checkpoint), .identity = OQ_NEVER,
        .peer_names = WORDS("--model-name", "--model-name-or-path", "--hf-path", "--hf-repo", "-m")},
    {"-o", OQ_TAKES_TEXT, "OUT", "The directory, or the .gguf file, to write (also --output).",
        CALIBRATE(output), EXPORT(output), .identity = OQ_NEVER,
        .in_sweep = {"DIR", "The directory to write (also --output). A rerun computes only what is missing."},
        .aliases = WORDS("--output", "--output-dir", "--save-dir"), .peer_names = WORDS("--mlx-path")},
    {"--overwrite", OQ_SETS_TRUE, NULL, "Replace an earlier output, once the new one is complete.",
        CALIBRATE(overwrite), EXPORT(overwrite), .identity = OQ_NEVER,
        .in_sweep = {NULL, "Compute the listed points again, replacing finished ones."}},
    {"--dry-run", OQ_SETS_TRUE, NULL, "Check everything and print the plan; write nothing.",
        CALIBRATE(dry_run), .identity = OQ_NEVER},

    /* The scheme and the files */
    {"--scheme", OQ_TAKES_TEXT, "NAME", "NVFP4, MXFP4, FP8_DYNAMIC, W4A16 and so on; also --kv-cache fp8.",
        CALIBRATE(scheme), SWEEP(schemes), .report.key = "scheme",
        .in_sweep = {"NAME,...", "NVFP4, FP8_DYNAMIC and so on, as more points; also --kv-cache fp8."},
        .completions = WORDS("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4",
                             "NVFP4A16", "MXFP4", "MXFP4A16"),
        .peer_names = WORDS("--data-type", "--q-mode")},
    {"--kv-cache", OQ_TAKES_TEXT, "TYPE",
        CALIBRATE(kv_cache), .choices = WORDS("fp8"), .report.key = "kv_cache",
        .peer_names = WORDS("--kv-cache-dtype", "--static-kv-dtype")},
    {"--wbits", OQ_TAKES_INTEGER, "N", "Bits for each weight, 2 to 8 (default: 4).",
        CALIBRATE(wbits), SWEEP(wbits), RANGE(2, 8), .identity = OQ_ALWAYS,
        .in_sweep = {"N,...", "Bits for each weight; --target-bits X,... and --gguf-type T,... add more points."},
        .peer_names = WORDS("--bits", "--q-bits")},
    {"--target-bits", OQ_TAKES_REAL, "X", "Instead, mix widths to at most X bits a weight, scales included.",
        CALIBRATE(target_bits), SWEEP(target_bits), RANGE(2, 9), .identity = OQ_ALWAYS,
        .report.key = "target_bits", .in_sweep.placeholder = "X,...",
        .peer_names = WORDS("--avg-bits", "--target-bpw")},
    {"--abits", OQ_TAKES_INTEGER, "N", "Bits for the inputs of linear layers, 2 to 8 (default: 16, for float).",
        CALIBRATE(abits), SWEEP(abits), .range = {2, 8, "from 2 to 8, or 16 for none", 16},
        .identity = OQ_ALWAYS, .in_sweep = {"N,...", "Bits for the inputs of linear layers; 16 for float."},
        .peer_names = WORDS("--act-bits")},
    {"--gguf-type", OQ_TAKES_TEXT, "TYPE", "q4_k_m, iq4_xs, f16 and so on (default: as in OUT's name, or by --wbits).",
        CALIBRATE(gguf_type), SWEEP(gguf_types), .identity = OQ_ALWAYS, .in_sweep.placeholder = "T,...",
        .completions = WORDS("q2_k", "q2_k_m", "q3_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_0", "q4_1", "q4_k", "q4_k_s",
                             "q4_k_m", "q5_0", "q5_1", "q5_k", "q5_k_s", "q5_k_m", "q6_k", "q8_0", "iq4_nl",
                             "iq4_xs", "mxfp4", "f16", "bf16")},
    {"--group-size", OQ_TAKES_GROUP, "N", "Weights that share a scale: N, channel or auto (128, 64 or 32).",
        CALIBRATE(group_size), SWEEP(group_sizes), RANGE(0, 1 << 28), .identity = OQ_ALWAYS,
        .in_sweep = {"N,...", "Weights that share a scale: N, channel or auto."},
        .completions = WORDS("auto", "32", "64", "128", "channel"), .peer_names = WORDS("--q-group-size")},
    {"--symmetric", OQ_SETS_TRUE, NULL, "Fix the zero point at the middle of the grid.",
        CALIBRATE(symmetric), .identity = OQ_ALWAYS, .peer_names = WORDS("--sym")},
    {"--quantize-qkv", OQ_SETS_TRUE, NULL, "With --abits, quantize queries, keys and values too (dense only).",
        CALIBRATE(quantize_qkv), .why_idle = without_abits, .identity = OQ_ALWAYS},
    {"--ignore", OQ_TAKES_TEXTS, "PATTERN...", "Layers to leave in float: down_proj, 'layers.0.*' or 're:REGEX'.",
        CALIBRATE(ignore), .identity = OQ_ALWAYS, .report.key = "ignore",
        .peer_names = WORDS("--fp-layers", "--ignore-layers")},
    {"--layer-bits", OQ_TAKES_TEXTS, "P=N...", "Widths by pattern, such as down_proj=8 or lm_head=6.",
        CALIBRATE(layer_bits), .identity = OQ_ALWAYS,
        .peer_names = WORDS("--layer-config", "--quant-lm-head", "--dynamic", "--lm-head", "--quant-predicate",
                            "--embed-bits", "--tensor-type", "--output-tensor-type", "--token-embedding-type")},
    {"--format", OQ_TAKES_TEXT, "NAME", "compressed-tensors (the default), gptq, awq, gguf, mlx or dense.",
        CALIBRATE(format), .completions = FORMATS, .identity = OQ_ALWAYS},
    {"--format", OQ_TAKES_TEXT, "NAME", "compressed-tensors, gptq, awq, gguf, mlx or dense.",
        EXPORT(format), .completions = FORMATS},
    {"--max-shard-size", OQ_TAKES_BYTES, "SIZE", "Of each safetensors file, such as 2GB (default: 5GB).",
        CALIBRATE(max_shard_size), EXPORT(max_shard_size), .range = {1, INFINITY, "above 0", 0}, .identity = OQ_NEVER},

    /* The method and its text */
    {"--method", OQ_TAKES_TEXT, "NAME", "best (the default), omniquant (LWC and LET) or rtn (plain rounding).",
        CALIBRATE(method), SWEEP(methods), .choices = WORDS("best", "omniquant", "rtn"),
        .identity = OQ_ALWAYS, .report.key = "method",
        .in_sweep = {"NAME,...", "best (the default), omniquant or rtn."},
        .peer_names = WORDS("--algorithm", "--alg")},
    {"--effort", OQ_TAKES_TEXT, "NAME", "quick, standard, thorough or auto (by device and model size).",
        CALIBRATE(effort), .choices = WORDS("auto", "quick", "standard", "thorough"),
        .identity = OQ_ALWAYS, .report = {"training", "effort"}},
    {"--calib", OQ_TAKES_TEXTS, "FILE...",
        "Text (.txt, .jsonl, .json, .csv; also .gz) or ids (.npy) (default: built in).",
        CALIBRATE(calib), .identity = OQ_NEVER, .report = {"calibration", "files"},
        .peer_names = WORDS("--dataset", "--dataset-path", "--data-path", "--calibration", "--calib-dataset",
                            "--imatrix")},
    {"--text-field", OQ_TAKES_TEXT, "KEY", "The field with the text (default: by its name); also --no-chat-template.",
        CALIBRATE(text_field), .why_idle = without_calib, .identity = OQ_NEVER, .report = {"calibration", "text_field"},
        .peer_names = WORDS("--text-column")},
    {"--no-chat-template", OQ_SETS_OFF,
        CALIBRATE(chat_template), .why_idle = without_calib, .identity = OQ_NEVER},
    {"--nsamples", OQ_TAKES_INTEGER, "N", "Windows of text, and --seqlen N their tokens (default: by effort).",
        CALIBRATE(nsamples), RANGE(4, MANY), .identity = OQ_ALWAYS, .report = {"calibration", "nsamples"},
        .peer_names = WORDS("--num-calibration-samples", "--num-samples")},
    {"--seqlen", OQ_TAKES_INTEGER, "N",
        CALIBRATE(seqlen), RANGE(2, MANY), .identity = OQ_ALWAYS, .report = {"calibration", "seqlen"},
        .peer_names = WORDS("--max-seq-length", "--sequence-length", "--ctx-size")},
    {"--seed", OQ_TAKES_INTEGER, "N", "Picks and orders the windows (default: 2).",
        CALIBRATE(seed), .usual = 2, .range = {0, INFINITY, "0 or more", 0}, .identity = OQ_ALWAYS, .report.key = "seed"},

    /* The stages */
    {"--lwc", OQ_SETS_ON, NULL, "Learn weight clipping (the default), or with --no-lwc do not.",
        CALIBRATE(lwc), .why_idle = if_rtn, .identity = OQ_ALWAYS, .report = {"training", "lwc"}},
    {"--no-lwc", OQ_SETS_OFF,
        CALIBRATE(lwc), .identity = OQ_NEVER, .peer_names = WORDS("--disable-minmax-tuning")},
    {"--let", OQ_SETS_ON, NULL, "Learn transformations everywhere; --no-let: nowhere (default: where they help).",
        CALIBRATE(let), .why_idle = if_rtn, .identity = OQ_ALWAYS, .report = {"training", "let"}},
    {"--no-let", OQ_SETS_OFF,
        CALIBRATE(let), .identity = OQ_NEVER},
    {"--no-second-order", OQ_SETS_OFF, NULL, "Leave out the rounding with error feedback.",
        CALIBRATE(second_order), .identity = OQ_ALWAYS, .report = {"training", "second_order"}},
    {"--aug-loss", OQ_SETS_TRUE, NULL, "Also match the original block's output on the quantized input.",
        CALIBRATE(aug_loss), .why_idle = without_any_steps, .identity = OQ_ALWAYS, .report = {"training", "aug_loss"}},
    {"--alpha", OQ_TAKES_REAL, "X", "Start LET as the paper does, with this exponent (default: our own).",
        CALIBRATE(alpha), RANGE(0, 1), .why_idle = without_let,
        .identity = OQ_ALWAYS, .report = {"training", "alpha"}},
    {"--batch-size", OQ_TAKES_INTEGER, "N",
        CALIBRATE(batch_size), RANGE(1, MANY), .identity = OQ_ALWAYS, .report = {"training", "batch_size"},
        .peer_names = WORDS("--bs", "--train-bs")},
    {"--epochs", OQ_TAKES_INTEGER, "N",
        "Passes for LWC and LET, in steps of --batch-size N windows (default: by effort).",
        CALIBRATE(epochs), RANGE(0, MANY), .why_idle = without_lwc_and_let,
        .identity = OQ_ALWAYS, .report = {"training", "epochs"}},
    {"--sampled-tokens", OQ_TAKES_INTEGER, "N",
        "Text that the model writes; --fresh-tokens N is for polishing (default: by effort).",
        CALIBRATE(sampled_tokens), RANGE(0, MANY), .why_idle = unless_best, .report = {"training", "sampled_tokens"}},
    {"--fresh-tokens", OQ_TAKES_INTEGER, "N",
        CALIBRATE(fresh_tokens), RANGE(0, MANY), .why_idle = without_polishing, .report = {"training", "fresh_tokens"}},
    {"--fisher-tokens", OQ_TAKES_INTEGER, "N", "Tokens that show which errors cost the most (default: by effort).",
        CALIBRATE(fisher_tokens), RANGE(0, MANY), .why_idle = without_second_order,
        .report = {"training", "fisher_tokens"}},
    {"--rounding-steps", OQ_TAKES_INTEGER, "N",
        "For each block, and --polish-steps N for the whole model (default: by effort).",
        CALIBRATE(rounding_steps), RANGE(0, MANY), .why_idle = unless_best,
        .identity = OQ_ALWAYS, .report = {"training", "rounding_steps"}, .peer_names = WORDS("--iters")},
    {"--polish-steps", OQ_TAKES_INTEGER, "N",
        CALIBRATE(polish_steps), RANGE(0, MANY), .why_idle = unless_best,
        .identity = OQ_ALWAYS, .report = {"training", "polish_steps"}},
    {"--lwc-lr", OQ_TAKES_REAL, "X", "Learning rate of LWC; also --let-lr X and --rounding-lr X (default: by steps).",
        CALIBRATE(lwc_lr), RATE, .why_idle = without_lwc_steps,
        .identity = OQ_ALWAYS, .report = {"training", "lwc_lr"}, .peer_names = WORDS("--minmax-lr")},
    {"--let-lr", OQ_TAKES_REAL, "X",
        CALIBRATE(let_lr), RATE, .why_idle = without_let_steps,
        .identity = OQ_ALWAYS, .report = {"training", "let_lr"}},
    {"--rounding-lr", OQ_TAKES_REAL, "X",
        CALIBRATE(rounding_lr), RATE, .why_idle = without_rounding_steps,
        .identity = OQ_ALWAYS, .report = {"training", "rounding_lr"}, .peer_names = WORDS("--lr")},

    /* A sweep's scores */
    {"--text", OQ_TAKES_TEXTS, "FILE...", "To score on (default: the held-out windows); also --eval-text-field KEY.",
        SWEEP(text), .peer_names = WORDS("--file", "-f")},
    {"--eval-text-field", OQ_TAKES_TEXT, "KEY",
        SWEEP(eval_text_field), .why_idle = without_text},
    {"--eval-windows", OQ_TAKES_INTEGER, "N", "Windows to score, of --eval-seqlen N tokens (default: all, of 2048).",
        SWEEP(eval_windows), RANGE(1, INT32_MAX), .why_idle = without_text, .peer_names = WORDS("--chunks")},
    {"--eval-seqlen", OQ_TAKES_INTEGER, "N",
        SWEEP(eval_seqlen), RANGE(2, MANY), .why_idle = without_text},

    /* omniq-eval */
    {"--text", OQ_TAKES_TEXTS, "FILE...", "Text (.txt, .jsonl, .json, .csv; also .gz) or ids (.npy) to score.",
        EVAL(text), .why_idle = with_prompt, .peer_names = WORDS("--dataset", "--data-path", "--file", "-f")},
    {"--text-field", OQ_TAKES_TEXT, "KEY", "The field or column with the text (default: by its name).",
        EVAL(text_field), .why_idle = with_prompt, .peer_names = WORDS("--text-column")},
    {"--no-chat-template", OQ_SETS_OFF, NULL, "Read chats as plain text, without their roles.",
        EVAL(chat_template), .why_idle = with_prompt},
    {"--reference", OQ_TAKES_TEXT, "MODEL", "The original, to measure KL divergence and agreement against.",
        EVAL(reference), .peer_names = WORDS("--kl-divergence", "--kl-divergence-base")},
    {"--seqlen", OQ_TAKES_INTEGER, "N", "Tokens in a window (default: 2048, or what the model and text allow).",
        EVAL(seqlen), RANGE(2, MANY), .why_idle = with_prompt,
        .peer_names = WORDS("--sequence-length", "--ctx-size", "-c")},
    {"--windows", OQ_TAKES_INTEGER, "N", "Score only the first N windows (default: all).",
        EVAL(windows), RANGE(1, INT32_MAX), .why_idle = with_prompt,
        .peer_names = WORDS("--num-samples", "--chunks")},
    {"--prompt", OQ_TAKES_TEXT, "TEXT", "Print each model's greedy continuation of TEXT in place of scores.",
        EVAL(prompt), .peer_names = WORDS("-p")},
    {"--max-new-tokens", OQ_TAKES_INTEGER, "N", "The most tokens to add to the prompt (default: 64).",
        EVAL(max_new_tokens), RANGE(1, MANY), .why_idle = without_prompt,
        .peer_names = WORDS("--max-tokens", "--n-predict", "--predict", "-n")},

    /* Where the model comes from, and where the work runs */
    {"--revision", OQ_TAKES_TEXT, "NAME", "Branch, tag or commit of a MODEL on the hub (default: main).",
        CALIBRATE(revision), EVAL(revision), .identity = OQ_NEVER, .report.key = "revision",
        .peer_names = WORDS("--model-revision")},
    {"--max-memory", OQ_TAKES_BYTES, "SIZE", "Beyond it, activations wait on the disk (default: what is free).",
        CALIBRATE(max_memory), .range = {1, INFINITY, "above 0", 0}, .identity = OQ_NEVER,
        .peer_names = WORDS("--low-cpu-mem-usage", "--offload-to-disk")},
    {"--device", OQ_TAKES_TEXT, "NAME", "auto, cpu, cuda or cuda:N (default: auto).",
        CALIBRATE(device.device), EVAL(device.device), EXPORT(device.device),
        .completions = WORDS("auto", "cpu", "cuda"), .identity = OQ_NEVER, .peer_names = WORDS("--device-map")},
    {"--compute-type", OQ_TAKES_TEXT, "T", "Of matrix products: auto, f32, bf16 or f16 (default: by device).",
        CALIBRATE(device.compute_type), EVAL(device.compute_type), EXPORT(device.compute_type),
        .completions = WORDS("auto", "f32", "bf16", "f16"), .identity = OQ_ALWAYS},
    {"--threads", OQ_TAKES_INTEGER, "N", "CPU threads (default: one for each processor).",
        CALIBRATE(device.threads), EVAL(device.threads), EXPORT(device.threads), RANGE(1, 1024),
        .identity = OQ_NEVER, .peer_names = WORDS("-t")},
    {0},
};
/* clang-format on */

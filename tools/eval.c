/* omniq-eval */
#include <stdlib.h>

#include "tools/columns.h"
#include "tools/command.h"

typedef struct {
    oq_eval_options options;
    word_list text;
} arguments;

static oq_status run(void *context, const oq_progress *progress, char **json, oq_error *err) {
    arguments *args = context;
    args->options.text = args->text.names;
    args->options.n_text = args->text.count;
    return oq_eval(&args->options, progress, json, err);
}

static void print_comparison(const json_t *result) {
    size_t agreeing = (size_t)oq_number_in(result, "agreeing_tokens");
    print_side_by_side((passage){"reference", text_at(result, "reference_continuation")},
                       (passage){"model", text_at(result, "continuation")});
    if (json_equal(json_object_get(result, "tokens"), json_object_get(result, "reference_tokens")))
        printf("\nAll tokens agree.\n");
    else
        printf("\nThey agree for %zu token%s.\n", agreeing, agreeing == 1 ? "" : "s");
}

static void print_table(void *context, const json_t *result) {
    const arguments *args = context;
    if (!args->options.prompt)
        print_scores(result);
    else if (args->options.reference)
        print_comparison(result);
    else
        print_passage(text_at(result, "continuation"));
}

int main(int argc, char **argv) {
    arguments args = {.options = oq_eval_defaults()};
    oq_eval_options *o = &args.options;
    const flag flags[] = {
        {"--text", FLAG_WORDS, &args.text, "FILE...",
         "Text (.txt, .jsonl, .json, .csv; also .gz) or ids (.npy) to score."},
        {"--text-field", FLAG_TEXT, &o->text_field, "KEY", "The field or column with the text (default: by its name)."},
        {"--reference", FLAG_TEXT, &o->reference, "MODEL",
         "The original, to measure KL divergence and agreement against."},
        {"--seqlen", FLAG_INTEGER, &o->seqlen, "N",
         "Tokens in a window (default: 2048, or what the model and text allow)."},
        {"--windows", FLAG_INTEGER, &o->windows, "N", "Score only the first N windows (default: all)."},
        {"--prompt", FLAG_TEXT, &o->prompt, "TEXT",
         "Print each model's greedy continuation of TEXT in place of scores."},
        {"--max-new-tokens", FLAG_INTEGER, &o->max_new_tokens, "N",
         "The most tokens to add to the prompt (default: 64)."},
        {"--revision", FLAG_TEXT, &o->revision, "NAME", "Branch, tag or commit of a MODEL on the hub (default: main)."},
        {"--model", FLAG_TEXT, &o->model, "MODEL", NULL},
    };
    const command eval = {
        .name = "omniq-eval",
        .summary = "score a language model, or continue a prompt",
        .usage = "MODEL --text FILE [flags]\n"
                 "       omniq-eval MODEL --prompt TEXT [flags]\n\n"
                 "Measures the perplexity of MODEL, float or quantized, and how far it strays from a reference;\n"
                 "or shows how each continues a prompt.",
        .examples =
            "  omniq-eval ./llama --text wiki.test.txt\n"
            "  omniq-eval llama-int4 --reference ./llama --text wiki.test.txt --seqlen 512 --windows 64 --json\n"
            "  omniq-eval llama-int4 --reference ./llama --prompt 'The capital of France is'\n",
        .flags = {flags, OQ_COUNT(flags)},
        .model = &o->model,
        .device = &o->device,
        .context = &args,
        .run = run,
        .print_table = print_table,
    };
    int exit_code = command_main(&eval, argc, argv);
    free(args.text.names);
    return exit_code;
}

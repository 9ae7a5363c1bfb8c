/* test-options TOOLS SOURCE: takes every row of the table of options through all that it drives. */
#include <math.h>
#include <stdio.h>
#include <wordexp.h>

#include "lib/calibrate/identity.h"
#include "lib/options/options.h"
#include "lib/sweep/points.h"
#include "tests/support/rig.h"
#include "tests/support/scratch.h"
#include "tests/support/tiny_model.h"
#include "tools/flags.h"

static const char *tools, *source;
static const char *const verbs[] = {
    [OQ_CALIBRATE] = "calibrate", [OQ_EVAL] = "eval", [OQ_EXPORT] = "export", [OQ_SWEEP] = "sweep"};

#define TEXT(...) (text(&(oq_error){""}, __VA_ARGS__))

__attribute__((format(printf, 2, 3))) static const char *text(oq_error *room, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(room->message, sizeof room->message, format, args);
    va_end(args);
    return room->message;
}

static bool has_row(oq_command command, const oq_option_row *row) {
    return row->place[command] || (command == OQ_SWEEP && row->place[OQ_CALIBRATE]);
}

/* Of a switch or a number, or of the pointer that any other field starts with. */
static size_t size_of(const oq_option *f) {
    return f->placeholder ? sizeof(int64_t) : f->kind == OQ_SETS_TRUE ? sizeof(bool) : sizeof(oq_switch);
}

/* ---- Command lines ---- */

typedef struct {
    oq_calibrate_options calibrate;
    oq_eval_options eval;
    oq_export_options export;
    oq_sweep_options sweep;
    void *options;
    flag_table table;
    wordexp_t words;
} call;

static bool parse(call *c, oq_command command, const char *line, oq_error *err) {
    *c = (call){oq_calibrate_defaults(), oq_eval_defaults(), oq_export_defaults(), .sweep = oq_sweep_defaults()};
    c->sweep.common = &c->calibrate;
    c->options = (void *[]){&c->calibrate, &c->eval, &c->export, &c->sweep}[command];
    c->table = describe_flags(command, c->options);
    require(wordexp(line, &c->words, WRDE_NOCMD) == 0);
    return parse_flags((int)c->words.we_wordc, c->words.we_wordv, &c->table, err);
}

static void must_parse(call *c, oq_command command, const char *line) {
    oq_error err;
    if (!parse(c, command, line, &err))
        stop_test("%s: %s", line, err.message);
}

static void call_free(call *c) {
    free_lists(&c->table);
    wordfree(&c->words);
}

static void expect_refusal(oq_command command, const char *flags, const char *words) {
    call c;
    oq_error err = {""};
    if (parse(&c, command, TEXT("omniq %s", flags), &err))
        oq_check_flags(command, c.options, &err);
    if (!strstr(err.message, words))
        stop_test("omniq-%s %s: \"%s\" lacks \"%s\"", verbs[command], flags, err.message, words);
    call_free(&c);
}

/* Where a value that the row allows is not enough for a calibration. `without` is what the flag is compared with. */
static const struct special {
    const char *flag, *with, *without;
} specials[] = {
    {"--gguf-type", "q8_0", ""},
    {"--group-size", "16", ""},
    {"--quantize-qkv", "--abits 8", "--abits 8"},
    {"--ignore", "down_proj up_proj", ""},
    {"--layer-bits", "down_proj=8 'layers.0.*=3'", ""},
    {"--seqlen", "12", ""},
    {"--lwc", "", "--no-lwc"},
    {"--compute-type", "f32", ""},
};

static struct special special_for(const oq_option_row *row) {
    for (size_t i = 0; i < OQ_COUNT(specials); i++)
        if (strcmp(specials[i].flag, row->flag) == 0)
            return specials[i];
    return (struct special){row->flag, NULL, ""};
}

/* The flag, with a value that is not its default. */
static oq_error example(const oq_option_row *row) {
    const char *value = row->placeholder ? "\"it's so\"" : "";
    for (const char *const *choice = row->choices ? row->choices : row->completions; choice && *choice; choice++)
        value = *choice;
    oq_error flag;
    if (special_for(row).with)
        text(&flag, "%s %s", row->flag, special_for(row).with);
    else if (row->kind == OQ_TAKES_REAL)
        text(&flag, "%s %.17g", row->flag, (row->range.lowest + row->range.highest) / 3);
    else if (row->kind >= OQ_TAKES_INTEGER)
        text(&flag, "%s %.0f", row->flag, row->range.lowest + 1);
    else
        text(&flag, "%s %s", row->flag, value);
    return flag;
}

static void every_spelling_sets_its_field_and_a_shortened_one_is_refused(void **state) {
    (void)state;
    for (oq_command command = 0; command < OQ_COUNT(verbs); command++)
        for (const oq_option_row *row = oq_option_table; row->flag; row++) {
            const char *flag = has_row(command, row) ? row->flag : NULL;
            for (size_t i = 0; flag; flag = row->aliases ? row->aliases[i++] : NULL) {
                call usual, given;
                must_parse(&usual, command, "omniq");
                must_parse(&given, command, TEXT("omniq %s%s", flag, example(row).message + strlen(row->flag)));
                const oq_option *f = given.table.flags;
                while (strcmp(f->flag, flag) != 0)
                    f++;
                if (memcmp(f->field, usual.table.flags[f - given.table.flags].field, size_of(f)) == 0)
                    stop_test("omniq-%s %s set nothing", verbs[command], flag);
                if (strlen(flag) > 4)
                    expect_refusal(command, TEXT("%.*s 1", (int)strlen(flag) - 1, flag), "unknown flag");
                expect_refusal(command, row->placeholder ? flag : TEXT("%s=1", flag),
                               row->placeholder ? "needs a value" : "takes no value");
                call_free(&usual);
                call_free(&given);
            }
        }
}

static void every_peers_name_gets_its_hint(void **state) {
    (void)state;
    for (oq_command command = 0; command < OQ_COUNT(verbs); command++)
        for (const oq_option_row *row = oq_option_table; row->flag; row++)
            for (const char *const *name = row->peer_names; has_row(command, row) && name && *name; name++)
                expect_refusal(command, TEXT("%s 1", *name), TEXT("flag %s; did you mean %s?", *name, row->flag));
    expect_refusal(OQ_CALIBRATE, "--dataset wikitext", "did you mean --calib?");
    expect_refusal(OQ_CALIBRATE, "--num_calibration_samples=8", "did you mean --nsamples?");
    expect_refusal(OQ_CALIBRATE, "--over", "did you mean --overwrite?");
}

static void every_range_and_choice_is_held(void **state) {
    (void)state;
    for (oq_command command = 0; command < OQ_COUNT(verbs); command++)
        for (const oq_option_row *row = oq_option_table; row->flag; row++) {
            if (!row->place[command] || (command == OQ_SWEEP && row->place[OQ_CALIBRATE]))
                continue;
            require((row->kind >= OQ_TAKES_INTEGER) == (row->range.lowest < row->range.highest));
            if (row->choices)
                expect_refusal(command, TEXT("%s other", row->flag), TEXT("%s must be ", row->flag));
            if (row->range.highest && isfinite(row->range.highest))
                expect_refusal(command, TEXT("%s %.0f", row->flag, row->range.highest + 1), " must be ");
            if (row->range.lowest > 0)
                expect_refusal(command, TEXT("%s %.0f", row->flag, ceil(row->range.lowest) - 1), "not ");
        }
}

static void arguments_are_read_as_documented(void **state) {
    (void)state;
    call c;
    must_parse(&c, OQ_SWEEP,
               "omniq -o=a_b --save_dir a_b --group_size -1 --group-size='auto, 32' --text_field=-a_b "
               "--max-memory 1.5GiB --calib one two -- -model");
    assert_string_equal(c.calibrate.output, "a_b");
    assert_string_equal(c.calibrate.text_field, "-a_b");
    assert_string_equal(c.calibrate.model, "-model");
    require(c.calibrate.n_calib == 2 && c.calibrate.max_memory == 3 << 29 && c.sweep.group_sizes.count == 3);
    assert_memory_equal(c.sweep.group_sizes.values, ((int64_t[]){OQ_GROUP_CHANNEL, OQ_AUTO, 32}), 3 * sizeof(int64_t));
    call_free(&c);
    must_parse(&c, OQ_CALIBRATE, "omniq --ignore a b --calib c owner/name --layer-bits d e");
    assert_string_equal(c.calibrate.model, "owner/name");
    require(c.calibrate.n_ignore == 2 && c.calibrate.n_calib == 1 && c.calibrate.n_layer_bits == 2);
    call_free(&c);
    const char *const unknown[] = {"-output a", "-oa", "--o a", "-wbits 4", "---wbits 4", "--=4", "-:"};
    for (size_t i = 0; i < OQ_COUNT(unknown); i++)
        expect_refusal(OQ_CALIBRATE, unknown[i], "unknown flag");
    expect_refusal(OQ_CALIBRATE, "-o --overwrite", "-o needs a value");
    expect_refusal(OQ_CALIBRATE, "--model a b", "both 'a' and 'b' were given as MODEL");
}

/* ---- What people read ---- */

/* Without roff's escapes. Free it. */
static char *output_of(const char *line) {
    char *output = calloc(1, 1 << 20);
    FILE *pipe = popen(line, "r");
    require(output && pipe);
    for (int c, size = 0; size + 1 < 1 << 20 && (c = fgetc(pipe)) != EOF;)
        if (c != '\\')
            output[size++] = (char)c;
    require(pclose(pipe) == 0);
    return output;
}

static bool mentions(const char *page, const char *word) {
    for (const char *at = strstr(page, word); at; at = strstr(at + 1, word))
        if (at > page && at[-1] != '-' && strchr(" \n`'[).,;:", at[strlen(word)]))
            return true;
    return false;
}

static void expect_rows(oq_command command, const char *line) {
    char *page = output_of(line);
    for (const oq_option_row *row = oq_option_table + 1; row->flag; row++) { /* the model needs no flag */
        const char *for_fish = TEXT("-%c %s", row->flag[1] == '-' ? 'l' : 's', row->flag + strspn(row->flag, "-"));
        if (has_row(command, row) && !mentions(page, strstr(line, "--print fish") ? for_fish : row->flag))
            stop_test("%s lacks %s", line, row->flag);
    }
    free(page);
}

static void every_flag_is_in_the_help_the_manual_page_the_completions_and_the_docs(void **state) {
    (void)state;
    const char *const flags[] = {"--help", "--print man", "--print bash", "--print zsh", "--print fish"};
    for (oq_command command = 0; command < OQ_COUNT(verbs); command++) {
        for (size_t i = 0; i < OQ_COUNT(flags); i++)
            expect_rows(command, TEXT("'%s/omniq-%s' %s", tools, verbs[command], flags[i]));
        expect_rows(command,
                    TEXT("cd '%s/docs' && cat commands.md %s", source, command == OQ_SWEEP ? "sweeps.md" : ""));
    }
    char *page = output_of(TEXT("cat '%s/docs/commands.md'", source));
    for (const oq_option_row *row = oq_option_table; row->flag; row++)
        if (row->report.key && !mentions(page, TEXT("`%s`", row->report.key)))
            stop_test("the docs lack the report's key %s", row->report.key);
    free(page);
}

/* ---- What runs keep ---- */

static void every_option_comes_back_from_a_points_command(void **state) {
    (void)state;
    for (const oq_option_row *row = oq_option_table + 1; row->flag; row++) {
        if (!row->place[OQ_CALIBRATE] || strcmp(row->flag, "-o") == 0)
            continue;
        call given, read_back;
        must_parse(&given, OQ_CALIBRATE, TEXT("omniq 'a model' -o point --ignore=-dashed %s", example(row).message));
        json_t *command = oq_point_command(&(oq_point){.options = given.calibrate, .name = "point"});
        must_parse(&read_back, OQ_CALIBRATE, json_string_value(command));
        for (size_t i = 0; i < given.table.count; i++) {
            const oq_option *f = &given.table.flags[i];
            const void *a = f->field, *b = read_back.table.flags[i].field;
            if (f->kind == OQ_TAKES_TEXT || f->kind == OQ_TAKES_TEXTS) {
                oq_strings texts[] = {{a, *(char *const *)a != NULL}, {b, *(char *const *)b != NULL}};
                if (f->kind == OQ_TAKES_TEXTS) {
                    memcpy(&texts[0], a, sizeof *texts);
                    memcpy(&texts[1], b, sizeof *texts);
                }
                assert_int_equal(texts[0].count, texts[1].count);
                for (size_t k = 0; k < texts[0].count; k++)
                    assert_string_equal(texts[0].values[k], texts[1].values[k]);
            } else {
                assert_memory_equal(a, b, size_of(f));
            }
        }
        json_decref(command);
        call_free(&given);
        call_free(&read_back);
    }
}

static json_t *identity_with(const char *flags) {
    call c;
    rig r;
    const char *windows = strstr(flags, "--seqlen") ? "short" : "model"; /* an array's rows fix the length */
    must_parse(&c, OQ_CALIBRATE, TEXT("omniq model --device cpu --threads 1 --calib %s/tokens.npy %s", windows, flags));
    rig_open(&r, c.calibrate);
    json_t *identity = json_incref(r.job.identity);
    rig_close(&r);
    call_free(&c);
    return identity;
}

static void every_marked_option_changes_the_identity_and_no_new_one_does_by_default(void **state) {
    (void)state;
    oq_error err;
    json_t *saved;
    assert_ok(tiny_model_write("model", (tiny_model){.config = tiny_llama}, &err));
    assert_ok(tiny_model_write("short", (tiny_model){.config = tiny_llama, .length = 12}, &err));
    assert_ok(oq_json_read(TEXT("%s/tests/fixtures/progress-v1/progress/run.json", source), &saved, &err));
    for (const oq_option_row *row = oq_option_table; row->flag; row++) {
        if (!row->place[OQ_CALIBRATE])
            continue;
        if ((row->identity == OQ_ALWAYS) != (json_object_get(json_object_get(saved, "identity"), row->flag) != NULL))
            stop_test("with %s, the first release's saved runs would not resume", row->flag);
        json_t *usual = identity_with(special_for(row).without);
        require((row->identity == OQ_ALWAYS) == (json_object_get(usual, row->flag) != NULL));
        if (row->identity != OQ_NEVER) {
            json_t *changed = identity_with(example(row).message), *value = json_object_get(changed, row->flag);
            if (!value || json_equal(value, json_object_get(usual, row->flag)))
                stop_test("%s leaves the identity as it is", example(row).message);
            json_decref(changed);
        }
        json_decref(usual);
    }
    json_decref(saved);
}

static void an_option_that_only_one_run_was_given_is_a_difference(void **state) {
    (void)state;
    json_t *without = json_pack("{s:i}", "--seed", 2), *with = json_pack("{s:i, s:i}", "--seed", 2, "--new", 1);
    oq_error difference;
    require(oq_name_difference(without, with, &difference));
    assert_string_equal(difference.message, "another --new (none, against 1 here)");
    require(oq_name_difference(with, without, &difference));
    assert_string_equal(difference.message, "another --new (1, against none here)");
    json_decref(without);
    json_decref(with);
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    tools = argv[1];
    source = argv[2];
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_spelling_sets_its_field_and_a_shortened_one_is_refused),
        cmocka_unit_test(every_peers_name_gets_its_hint),
        cmocka_unit_test(every_range_and_choice_is_held),
        cmocka_unit_test(arguments_are_read_as_documented),
        cmocka_unit_test(every_flag_is_in_the_help_the_manual_page_the_completions_and_the_docs),
        cmocka_unit_test(every_option_comes_back_from_a_points_command),
        scratch_test(every_marked_option_changes_the_identity_and_no_new_one_does_by_default),
        cmocka_unit_test(an_option_that_only_one_run_was_given_is_a_difference),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

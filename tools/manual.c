#include "tools/manual.h"

#include <string.h>

#define EXIT_STATUS "0 done, 1 the work failed, 2 the call or its input is wrong, 128+N signal N."

static void each_flag(manual m, void (*print)(const command *, const flag *)) {
    for (const flag_table *table = m.tables; table < m.tables + m.n_tables; table++)
        for (size_t i = 0; i < table->count; i++)
            print(m.cmd, &table->flags[i]);
}

/* NULL for a flag that takes a number, a file or anything else. */
static const char *choices_of(const flag *f) {
    static const struct {
        const char *flag, *choices;
    } known[] = {
        {"--method", "best omniquant rtn"},
        {"--effort", "auto quick standard thorough"},
        {"--format", "compressed-tensors gptq awq gguf mlx dense"},
        {"--group-size", "auto 32 64 128 channel"},
        {"--gguf-type",
         "q2_k q2_k_m q3_k q3_k_s q3_k_m q3_k_l q4_0 q4_1 q4_k q4_k_s q4_k_m q5_0 q5_1 q5_k q5_k_s q5_k_m q6_k q8_0"},
        {"--device", "auto cpu cuda"},
        {"--compute-type", "auto f32 bf16 f16"},
        {"--print", "man bash zsh fish"},
    };
    for (size_t i = 0; i < OQ_COUNT(known); i++)
        if (strcmp(f->name, known[i].flag) == 0)
            return known[i].choices;
    return NULL;
}

static void print_help_line(const command *cmd, const flag *f) {
    (void)cmd;
    if (f->help)
        printf("  %s %-*s %s\n", f->name, (int)(21 - strlen(f->name)), f->placeholder ? f->placeholder : "", f->help);
}

void print_help(manual m) {
    printf("Usage: %s %s\n\n", m.cmd->name, m.cmd->usage);
    each_flag(m, print_help_line);
    printf("\nExamples:\n%sExit status: " EXIT_STATUS "\n", m.cmd->examples);
}

/* Ends the line. */
static void print_roff(const char *text, size_t length) {
    for (size_t i = 0; i < length && text[i]; i++)
        printf("%s%s%c", i == 0 || text[i - 1] == '\n' ? "\\&" : "", text[i] == '-' ? "\\" : "", text[i]);
    putchar('\n');
}

static void print_man_entry(const command *cmd, const flag *f) {
    (void)cmd;
    if (!f->help)
        return;
    printf(".TP\n.BI ");
    for (const char *c = f->name; *c; c++)
        printf("%s%c", *c == '-' ? "\\" : "", *c);
    printf(" \" %s\"\n", f->placeholder ? f->placeholder : "");
    print_roff(f->help, SIZE_MAX);
}

static void print_man(manual m) {
    const command *cmd = m.cmd;
    const char *description = strstr(cmd->usage, "\n\n") + 2;
    printf(".TH %s 1 \"\" \"omniq %s\"\n.SH NAME\n%s \\- %s\n.SH SYNOPSIS\n.B %s\n", cmd->name, oq_version(), cmd->name,
           cmd->summary, cmd->name);
    print_roff(cmd->usage, strcspn(cmd->usage, "\n"));
    printf(".SH DESCRIPTION\n");
    print_roff(description, SIZE_MAX);
    printf(".SH OPTIONS\n");
    each_flag(m, print_man_entry);
    printf(".SH EXAMPLES\n.nf\n");
    print_roff(cmd->examples, strlen(cmd->examples) - 1);
    printf(".fi\n.SH EXIT STATUS\n" EXIT_STATUS
           "\n.SH SEE ALSO\nomniq\\-calibrate(1), omniq\\-eval(1), omniq\\-export(1), omniq\\-sweep(1). The whole "
           "manual, with the keys of the JSON results, is in share/doc/omniq under the installation's prefix.\n");
}

static void print_bash_case(const command *cmd, const flag *f) {
    (void)cmd;
    if (choices_of(f))
        printf("    %s) words='%s' ;;\n", f->name, choices_of(f));
}

static void print_name(const command *cmd, const flag *f) {
    (void)cmd;
    printf(" %s", f->name);
}

static void print_bash(manual m) {
    printf("_%s() {\n  local words=\n  case $3 in\n", m.cmd->name);
    each_flag(m, print_bash_case);
    printf("  esac\n  [[ $2 != -* ]] || words='");
    each_flag(m, print_name);
    printf("'\n  mapfile -t COMPREPLY < <(compgen -W \"$words\" -- \"$2\")\n}\ncomplete -o default -F _%s %s\n",
           m.cmd->name, m.cmd->name);
}

/* Without what either shell would take for syntax. */
static void print_summary(const flag *f) {
    for (const char *c = f->help; c && *c && strncmp(c, " (", 2) != 0; c++)
        if (!strchr("'[]\\", *c))
            putchar(*c);
}

static void print_zsh_argument(const command *cmd, const flag *f) {
    (void)cmd;
    printf("  '%s[", f->name);
    print_summary(f);
    if (choices_of(f))
        printf("]:%s:(%s)' \\\n", f->placeholder, choices_of(f));
    else
        printf("]%s' \\\n", !f->placeholder                                 ? ""
                            : f->kind == FLAG_TEXT || f->kind == FLAG_WORDS ? ":value:_files"
                                                                            : ":number: ");
}

static void print_fish_line(const command *cmd, const flag *f) {
    bool is_long = f->name[1] == '-';
    printf("complete -c %s -%c %s", cmd->name, is_long ? 'l' : 's', f->name + 1 + is_long);
    if (choices_of(f))
        printf(" -xa '%s'", choices_of(f));
    printf("%s -d '", f->placeholder ? " -r" : "");
    print_summary(f);
    printf("'\n");
}

oq_status print_manual(manual m, const char *kind, oq_error *err) {
    if (strcmp(kind, "man") == 0) {
        print_man(m);
    } else if (strcmp(kind, "bash") == 0) {
        print_bash(m);
    } else if (strcmp(kind, "zsh") == 0) {
        printf("#compdef %s\n_arguments \\\n", m.cmd->name);
        each_flag(m, print_zsh_argument);
        printf("  '*:file:_files'\n");
    } else if (strcmp(kind, "fish") == 0) {
        each_flag(m, print_fish_line);
    } else {
        return OQ_FAIL(err, OQ_ERR_INPUT, "--print takes man, bash, zsh or fish, not '%s'", kind);
    }
    return OQ_OK;
}

/* What is done with every row of the table. `options` is the struct of that command. */
#ifndef OQ_OPTIONS_OPTIONS_H
#define OQ_OPTIONS_OPTIONS_H

#include "lib/io/json.h"
#include "lib/options/table.h"

/* Refuses a value outside its range or choices, and then an option that would have no effect. For a sweep it leaves
 * out what must be checked for each point: the lists, and the effect of the common options. */
oq_status oq_check_flags(oq_command command, const void *options, oq_error *err);
oq_status oq_check_effects(oq_command command, const void *options, oq_error *err);

/* The first option that would have no effect, or NULL. */
const oq_option_row *oq_find_idle_option(oq_command command, const void *options);

/* In a sweep, an option need only apply to some points. This gives each that has no effect on `point` its default
 * there, and each other its default in `unused`, which in the end holds those that no point can use. */
void oq_drop_idle_options(oq_calibrate_options *point, oq_calibrate_options *unused);

/* Each adds the rows that are marked for it, and fails with a value other than 0, as Jansson does. */
int oq_add_options_to_identity(const oq_calibrate_options *options, json_t *identity);
int oq_add_options_to_report(const oq_calibrate_options *options, json_t *report);

/* Spells out the flags that lead from the defaults to these options, one call for each value of a list. `value` is
 * NULL for a flag that takes none. With `only_swept`, just those that a sweep has lists for. */
void oq_spell_options(const oq_calibrate_options *options, bool only_swept,
                      void (*take)(void *context, const char *flag, const char *value), void *context);

#endif

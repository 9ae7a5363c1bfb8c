/* show_results csv|page|plot RESULTS.json: prints what a sweep with those results would write. */
#include <string.h>

#include "lib/io/json.h"
#include "lib/sweep/show/show.h"

static const struct {
    const char *name;
    void (*print)(FILE *, const json_t *);
} views[] = {{"csv", oq_print_sweep_csv}, {"page", oq_print_sweep_page}, {"plot", oq_print_sweep_plot}};

int main(int argc, char **argv) {
    oq_error err = {"usage: show_results csv|page|plot RESULTS.json"};
    json_t *results;
    for (size_t i = 0; argc == 3 && i < OQ_COUNT(views); i++)
        if (strcmp(argv[1], views[i].name) == 0 && oq_json_read(argv[2], &results, &err) == OQ_OK) {
            views[i].print(stdout, results);
            json_decref(results);
            return 0;
        }
    fprintf(stderr, "%s\n", err.message);
    return 2;
}

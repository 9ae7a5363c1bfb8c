#include "lib/calibrate/plan/presets.h"

#include <assert.h>
#include <string.h>

#include "lib/status.h"

enum { QUICK, STANDARD, THOROUGH };

static const oq_preset presets[] = {
    [QUICK] = {"quick", {128, 128, 128, 2, 65536}, {128, 1}, {256, 4, 0, 16, 4}, {0, 1, 0}},
    [STANDARD] = {"standard", {128, 256, 2048, 8, 262144}, {512, 2}, {256, 16, 48, 48, 12}, {12, 1, 0}},
    [THOROUGH] = {"thorough", {128, 512, 2048, 12, 262144}, {1024, 8}, {512, 32, 256, 192, 24}, {48, 4, 384}},
};

const oq_preset *oq_find_preset(const char *name) {
    size_t i = 0;
    while (i < OQ_COUNT(presets) && strcmp(name, presets[i].name) != 0)
        i++;
    assert(i < OQ_COUNT(presets)); /* the table of options offers no other */
    return &presets[i];
}

/* A CPU does about a hundredth of a GPU's work in the same time. */
const oq_preset *oq_usual_preset(bool on_cpu, uint64_t weights) {
    if (on_cpu)
        return &presets[weights <= 20000000 ? STANDARD : QUICK];
    return &presets[weights <= 15000000000 ? THOROUGH : STANDARD];
}

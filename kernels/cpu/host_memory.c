#include "kernels/cpu/host_memory.h"

#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/sizes.h"
#include "lib/status.h"

/* The number after `key` on the first line that starts with it, or SIZE_MAX if there is none. */
static size_t read_number(const char *path, const char *key) {
    FILE *file = fopen(path, "re");
    size_t number = SIZE_MAX, key_length = strlen(key);
    char line[256];
    while (file && number == SIZE_MAX && fgets(line, sizeof line, file)) {
        if (strncmp(line, key, key_length) != 0)
            continue;
        char *end;
        size_t value = strtoull(line + key_length, &end, 10);
        number = end == line + key_length ? SIZE_MAX : value;
    }
    if (file)
        fclose(file);
    return number;
}

typedef struct {
    const char *controller, *mount, *limit, *used;
} cgroup_version;

static const cgroup_version versions[] = {{"::", "", "memory.max", "anon "},
                                          {":memory:", "/memory", "memory.limit_in_bytes", "total_rss "}};

static size_t read_in_group(const char *root, const cgroup_version *version, const char *group, const char *name,
                            const char *key) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s%s%s/%s", root, version->mount, group, name);
    return read_number(path, key);
}

/* Slurm and systemd set their limits on an ancestor of the process's group. A container sees only the root. */
static size_t room_along(const char *root, const cgroup_version *version, char *group) {
    size_t room = SIZE_MAX;
    for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
        *end = 0;
        size_t limit = read_in_group(root, version, group, version->limit, "");
        size_t used = read_in_group(root, version, group, "memory.stat", version->used);
        if (limit != SIZE_MAX && used != SIZE_MAX)
            room = smaller(room, limit - smaller(used, limit));
    }
    return room;
}

size_t oq_cgroup_room(const char *memberships, const char *root) {
    FILE *file = fopen(memberships, "re");
    size_t room = SIZE_MAX;
    char line[PATH_MAX];
    while (file && fgets(line, sizeof line, file)) {
        char *rest = line + strcspn(line, ":");
        for (const cgroup_version *version = versions; version < versions + OQ_COUNT(versions); version++)
            if (strncmp(rest, version->controller, strlen(version->controller)) == 0)
                room = smaller(room, room_along(root, version, rest + strlen(version->controller)));
    }
    if (file)
        fclose(file);
    return room;
}

size_t oq_host_available_bytes(void) {
    size_t kibibytes = read_number("/proc/meminfo", "MemAvailable:");
    return smaller(kibibytes == SIZE_MAX ? SIZE_MAX : kibibytes * 1024,
                   oq_cgroup_room("/proc/self/cgroup", "/sys/fs/cgroup"));
}

size_t oq_host_peak_bytes(void) {
    size_t kibibytes = read_number("/proc/self/status", "VmHWM:");
    return kibibytes == SIZE_MAX ? 0 : kibibytes * 1024;
}

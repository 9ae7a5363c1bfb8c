/* How much of the host's memory this process has, and has taken. */
#ifndef OQ_KERNELS_CPU_HOST_MEMORY_H
#define OQ_KERNELS_CPU_HOST_MEMORY_H

#include <stddef.h>

/* The memory that this process could still take without swapping or exceeding a limit of its control groups. */
size_t oq_host_available_bytes(void);

/* What those limits leave, or SIZE_MAX. The paths are those of /proc/self/cgroup and /sys/fs/cgroup. */
size_t oq_cgroup_room(const char *memberships, const char *root);

/* The peak resident memory of this program, or 0 if unknown. Unlike getrusage, it leaves out the one that started it.
 */
size_t oq_host_peak_bytes(void);

#endif

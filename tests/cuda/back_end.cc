/* The emulator has an entry of its own, which calls this one. */
#define oq_cuda_module_entry oq_real_module_entry
/* Small enough that the harness's windows and experts take several passes, but for a timeline. */
#include "tests/cuda/emulator/timeline.h"
#define OQ_BUDGET(bytes) (emulator::timeline::is_on ? (bytes) : 1500000UL)
/* The C library's are calls, in the innermost loops. */
#define fmaxf(a, b) emulator::max_of(a, b)
#define fminf(a, b) emulator::min_of(a, b)
#include "kernels/cuda/back_end.cu"

/* Device and pinned memory. Both start as NaN and end at a page that faults, and the host cannot touch the former. */
#include <map>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/cuda/emulator/emulator.h"
#include "tests/cuda/emulator/timeline.h"

namespace emulator {
namespace {

constexpr size_t ALIGNMENT = 256;

enum class kind { device, library, pinned };

struct allocation {
    kind use;
    char *start, *pages;
    size_t bytes, page_bytes; /* a guard page lies on either side of the pages */
};

std::map<const char *, allocation> allocations;
size_t device_bytes;

size_t page_size() {
    return static_cast<size_t>(sysconf(_SC_PAGESIZE));
}

size_t round_up(size_t bytes, size_t unit) {
    return (bytes + unit - 1) / unit * unit;
}

/* The address just past an allocation counts as its own. */
allocation *owner_of(const void *address) {
    auto after = allocations.upper_bound(static_cast<const char *>(address));
    if (after == allocations.begin())
        return nullptr;
    allocation &found = std::prev(after)->second;
    return address <= found.start + found.bytes ? &found : nullptr;
}

void set_access(const allocation &a, bool is_open) {
    if (mprotect(a.pages, a.page_bytes, is_open ? PROT_READ | PROT_WRITE : PROT_NONE) != 0)
        misuse("the host cannot back %zu bytes of emulated memory", a.bytes);
}

cudaError_t allocate(kind use, void **address, size_t bytes) {
    host_stalls++;
    if (fault != cudaSuccess)
        return fault;
    size_t page_bytes = round_up(bytes, page_size());
    if (use == kind::device && device_bytes + bytes > card.memory_bytes)
        return cudaErrorMemoryAllocation;
    void *mapping =
        mmap(nullptr, page_bytes + 2 * page_size(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED)
        return cudaErrorMemoryAllocation;
    char *pages = static_cast<char *>(mapping) + page_size();
    allocation a = {use, pages + page_bytes - round_up(bytes, ALIGNMENT), pages, bytes, page_bytes};
    set_access(a, true);
    if (!timeline::is_on || use == kind::pinned) { /* a timeline leaves nearly all of the card's memory untouched */
        madvise(pages, page_bytes, MADV_HUGEPAGE);
        memset(pages, timeline::is_on ? 0 : 0xff, page_bytes);
    }
    set_access(a, timeline::is_on || use == kind::pinned);
    device_bytes += use == kind::device ? bytes : 0;
    allocations[a.start] = a;
    *address = a.start;
    return cudaSuccess;
}

/* It does not wait for queued work, which CUDA only may do. Work that still needs the memory then faults. */
cudaError_t release(bool is_pinned, void *address) {
    if (!address)
        return fault;
    host_stalls++;
    const allocation *a = owner_of(address);
    if (!a || a->start != address || (a->use == kind::pinned) != is_pinned)
        misuse("freeing %p, which is not an allocation of that kind", address);
    munmap(a->pages - page_size(), a->page_bytes + 2 * page_size());
    device_bytes -= is_pinned ? 0 : a->bytes;
    allocations.erase(static_cast<const char *>(address));
    return fault;
}

void require_within(const char *what, const allocation &a, const void *address, size_t bytes) {
    if (bytes > static_cast<size_t>(a.start + a.bytes - static_cast<const char *>(address)))
        misuse("%s runs past the end of an allocation of %zu bytes", what, a.bytes);
}

/* Two small integers or floats side by side make a number too low or too high to be a mapped address. */
bool is_host_address(char *address) {
    auto number = reinterpret_cast<uintptr_t>(address);
    unsigned char resident;
    return static_cast<uint64_t>(number) >> 45 != 0 && mincore(address - number % page_size(), 1, &resident) == 0;
}

} // namespace

void open_device_memory(bool is_open) {
    for (const auto &entry : allocations)
        if (entry.second.use == kind::device)
            set_access(entry.second, is_open);
}

void require_device_range(const char *what, const void *address, size_t bytes) {
    const allocation *a = owner_of(address);
    if (!a || a->use != kind::device)
        misuse("%s is not in device memory", what);
    require_within(what, *a, address, bytes);
}

void hand_to_library(const void *address) {
    owner_of(address)->use = kind::library;
}

void require_no_allocations() {
    if (!allocations.empty())
        misuse("%zu allocations were never freed", allocations.size());
}

void reject_host_pointers(const void *argument, size_t bytes) {
    for (size_t offset = 0; !timeline::is_on && offset + sizeof(char *) <= bytes; offset += sizeof(char *)) {
        char *address;
        memcpy(&address, static_cast<const char *>(argument) + offset, sizeof address);
        const allocation *a = owner_of(address);
        if (a ? a->use != kind::device : is_host_address(address))
            misuse("a kernel was given a host pointer, at byte %zu of an argument of %zu bytes", offset, bytes);
    }
}

} // namespace emulator

using namespace emulator;

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    *total = card.memory_bytes;
    *available = card.memory_bytes > device_bytes ? card.memory_bytes - device_bytes : 0;
    return fault;
}

cudaError_t cudaMalloc(void **address, size_t bytes) {
    return allocate(kind::device, address, bytes);
}

cudaError_t cudaMallocHost(void **address, size_t bytes) {
    return allocate(kind::pinned, address, bytes);
}

cudaError_t cudaFree(void *address) {
    return release(false, address);
}

cudaError_t cudaFreeHost(void *address) {
    return release(true, address);
}

/* A copy from pinned memory lands as late as it may, or in descending order as early as it may. */
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
    const allocation *target = owner_of(to), *source = owner_of(from);
    if (!target && !source)
        misuse("a copy from ordinary host memory to ordinary host memory");
    if (target)
        require_within("a copy's target", *target, to, bytes);
    if (source)
        require_within("a copy's source", *source, from, bytes);
    if (target == source && to < static_cast<const char *>(from) + bytes && from < static_cast<char *>(to) + bytes)
        misuse("a copy between ranges that overlap");
    bool within = target && source && target->use == kind::device && source->use == kind::device;
    double rate = within             ? timeline::MEMORY_RATE / 2
                  : target && source ? timeline::PINNED_RATE
                                     : timeline::PAGEABLE_RATE;
    enqueue(stream, {static_cast<double>(bytes) / rate, within, bytes <= timeline::REAL_BYTES},
            [=] { memcpy(to, from, bytes); });
    if (card.order == run_order::descending && source && source->use == kind::pinned)
        run_queued(stream);
    return fault;
}

cudaError_t cudaMemsetAsync(void *address, int value, size_t bytes, cudaStream_t stream) {
    require_device_range("memory to be set", address, bytes);
    return enqueue(stream, {static_cast<double>(bytes) / timeline::MEMORY_RATE, true},
                   [=] { memset(address, value, bytes); });
}

#include "lib/hub/download.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <nettle/nettle-meta.h>
#include <nettle/sha1.h>
#include <nettle/sha2.h>
#include <nettle/version.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>
#include <zlib.h>

#include "lib/notify.h"

#define HEX_DIGITS "0123456789abcdef"
#define TAG_CHARACTERS "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ-_"
#define CACHE_ADVICE "HF_HOME chooses where downloads go, and HF_HUB_OFFLINE=1 uses only what is there"

enum { LOCK_MODE = 0664 };

/* ---- The file that a download grows in ----
 * Locks do nothing on some cluster filesystems, so each process has one of its own, and takes over another's only once
 * that has been put aside or its writer is known to be dead. Names are TAG.MACHINE-PROCESS-RANDOM.incomplete, where the
 * process is 0 once the file has been put aside. */

typedef struct {
    const char *blobs, *tag;
    oq_path path;
    int fd;
} partial_file;

/* The same wherever a process id means the same process. */
static unsigned long this_machine(void) {
    struct utsname system = {0};
    struct stat space = {0};
    uname(&system);
    stat("/proc/self/ns/pid", &space);
    return crc32_z((uint32_t)space.st_ino, (const Bytef *)system.nodename, strlen(system.nodename));
}

static oq_status make_name(const partial_file *partial, pid_t writer, oq_path *path, oq_error *err) {
    return oq_path_format(path, err, "%s/%s.%08lx-%d-%08x.incomplete", partial->blobs, partial->tag, this_machine(),
                          (int)writer, oq_hub_random());
}

static bool is_abandoned(const char *name, const char *tag) {
    size_t length = strlen(tag);
    if (strncmp(name, tag, length) != 0 || name[length] != '.')
        return false;
    char *end;
    unsigned long machine = strtoul(name + length + 1, &end, 16);
    if (*end != '-')
        return false;
    long writer = strtol(end + 1, &end, 10);
    return *end == '-' &&
           (writer == 0 || (writer > 0 && machine == this_machine() && kill((pid_t)writer, 0) != 0 && errno == ESRCH));
}

/* Of the processes that try to rename a file, one succeeds. The longest file is kept. */
static void take_over_abandoned(const partial_file *partial) {
    DIR *folder = opendir(partial->blobs);
    off_t longest = 0;
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        struct stat info;
        if (!is_abandoned(entry->d_name, partial->tag) ||
            fstatat(dirfd(folder), entry->d_name, &info, AT_SYMLINK_NOFOLLOW) != 0 || !S_ISREG(info.st_mode))
            continue;
        if (info.st_size <= longest || info.st_uid != geteuid()) /* another user's could not be given our mode */
            unlinkat(dirfd(folder), entry->d_name, 0);
        else if (renameat(dirfd(folder), entry->d_name, AT_FDCWD, partial->path.text) == 0)
            longest = info.st_size;
    }
    if (folder)
        closedir(folder);
}

/* It starts with what an earlier download of the tag left, if anything. One of the two below must follow a success. */
static oq_status open_partial(partial_file *partial, const char *blobs, const char *tag, oq_error *err) {
    *partial = (partial_file){.blobs = blobs, .tag = tag};
    const char *path = partial->path.text;
    struct stat fresh; /* its mode is what the umask and the folder's access list give a blob */
    OQ_TRY(oq_make_directories(blobs, err));
    OQ_TRY(make_name(partial, getpid(), &partial->path, err));
    OQ_TRY(oq_write_file(path, "", 0, err));
    if (stat(path, &fresh) == 0) {
        take_over_abandoned(partial);
        chmod(path, fresh.st_mode & ACCESSPERMS);
    }
    partial->fd = oq_open(path, O_RDWR);
    return partial->fd >= 0 ? OQ_OK : OQ_FAIL(err, OQ_ERR_IO, "cannot open %s: %s", path, strerror(errno));
}

/* Leaves it for a later run to go on with. */
static void put_aside(partial_file *partial) {
    oq_path aside;
    oq_error ignored;
    bool is_empty = lseek(partial->fd, 0, SEEK_END) <= 0;
    close(partial->fd);
    if (is_empty || make_name(partial, 0, &aside, &ignored) != OQ_OK || rename(partial->path.text, aside.text) != 0)
        unlink(partial->path.text);
}

/* Makes it the file `blob`, unless another process was quicker. */
static oq_status finish_partial(partial_file *partial, const char *blob, oq_error *err) {
    oq_status status = oq_close_written(partial->fd, partial->path.text, err);
    if (status == OQ_OK && !oq_is_file(blob) && rename(partial->path.text, blob) != 0) /* one may be in use */
        status = OQ_FAIL(err, OQ_ERR_IO, "cannot create %s: %s", blob, strerror(errno));
    unlink(partial->path.text);
    return status;
}

/* ---- The download ---- */

typedef struct {
    const oq_hub_source *source;
    const char *name;
    oq_path url, stage;
    oq_http_reply facts; /* the tag and the size */
    partial_file partial;
    bool write_failed;
} download;

static oq_status send_request(download *d, oq_http_request *request, oq_http_reply *reply, oq_error *err) {
    request->path = d->url.text;
    request->stage = d->stage.text;
    oq_status status = oq_http_send(d->source->http, request, reply, err);
    if (d->write_failed)
        return OQ_FAIL(err, status, "%s; " CACHE_ADVICE, err->message);
    return status == OQ_ERR_IO ? oq_http_explain(d->source->http, reply, d->source->repository, d->name, err) : status;
}

static oq_status store(void *context, const void *data, size_t size, uint64_t offset, oq_error *err) {
    download *d = context;
    if (offset + size > (uint64_t)d->facts.size)
        return OQ_FAIL(err, OQ_ERR_IO, "the server sent more than the %" PRId64 " bytes it announced", d->facts.size);
    oq_status status = oq_write_at(d->partial.fd, data, size, offset, d->partial.path.text, err);
    d->write_failed = status != OQ_OK;
    return status;
}

/* The hub's tag is the SHA-256 of a large file, or else Git's SHA-1. A mirror's may be neither. */
static const struct nettle_hash *hash_of_tag(const char *tag) {
    size_t digits = strspn(tag, HEX_DIGITS);
    if (tag[digits] != '\0')
        return NULL;
    if (digits == (size_t)2 * SHA256_DIGEST_SIZE)
        return &nettle_sha256;
    return digits == (size_t)2 * SHA1_DIGEST_SIZE ? &nettle_sha1 : NULL;
}

static oq_status verify(const download *d, bool *intact, oq_error *err) {
    const oq_progress *progress = d->source->http->progress;
    const struct nettle_hash *hash = hash_of_tag(d->facts.tag);
    *intact = lseek(d->partial.fd, 0, SEEK_END) == d->facts.size;
    if (*intact && !hash)
        oq_note(progress, "note: the server gives no checksum for %s; only its size was checked", d->name);
    if (!*intact || !hash)
        return OQ_OK;

    union {
        struct sha1_ctx sha1;
        struct sha256_ctx sha256;
    } state;
    uint8_t buffer[1 << 16];
    hash->init(&state);
    if (hash == &nettle_sha1) /* Git's header includes the NUL */
        hash->update(&state, (size_t)snprintf((char *)buffer, 32, "blob %" PRId64, d->facts.size) + 1, buffer);
    oq_path stage;
    OQ_TRY(oq_path_format(&stage, err, "verifying %s", d->name));
    for (int64_t done = 0; done < d->facts.size;) {
        size_t left = (size_t)(d->facts.size - done), size = left < sizeof buffer ? left : sizeof buffer;
        OQ_TRY(oq_read_at(d->partial.fd, buffer, size, (uint64_t)done, d->partial.path.text, err));
        hash->update(&state, size, buffer);
        done += (int64_t)size;
        OQ_TRY(oq_advance(progress, stage.text, (double)done / (double)d->facts.size, err));
    }
#if NETTLE_VERSION_MAJOR >= 4
    hash->digest(&state, buffer);
#else
    hash->digest(&state, hash->digest_size, buffer);
#endif
    for (size_t i = 0; i < hash->digest_size; i++)
        *intact &=
            d->facts.tag[2 * i] == HEX_DIGITS[buffer[i] >> 4] && d->facts.tag[2 * i + 1] == HEX_DIGITS[buffer[i] & 15];
    return OQ_OK;
}

/* The second try starts from nothing, in case the damage lay in what an earlier run left. */
static oq_status fill_partial(download *d, oq_error *err) {
    for (int attempt = 0; attempt < 2; attempt++) {
        off_t present = lseek(d->partial.fd, 0, SEEK_END);
        oq_http_request request = {
            .sink = store, .context = d, .offset = (uint64_t)present, .size = (uint64_t)d->facts.size};
        oq_http_reply reply;
        if (present >= 0 && present < d->facts.size)
            OQ_TRY(send_request(d, &request, &reply, err));
        bool intact;
        OQ_TRY(verify(d, &intact, err));
        if (intact)
            return OQ_OK;
        if (TEMP_FAILURE_RETRY(ftruncate(d->partial.fd, 0)) != 0)
            return OQ_FAIL(err, OQ_ERR_IO, "cannot write %s: %s", d->partial.path.text, strerror(errno));
    }
    return OQ_FAIL(err, OQ_ERR_IO, "%s of %s arrived twice with the wrong checksum; check any proxy or mirror in use",
                   d->name, d->source->repository);
}

static oq_status fetch_blob(download *d, const char *blobs, const char *blob, oq_error *err) {
    if (open_partial(&d->partial, blobs, d->facts.tag, err) != OQ_OK)
        return OQ_FAIL(err, OQ_ERR_IO, "%s; " CACHE_ADVICE, err->message);
    oq_status status = fill_partial(d, err);
    if (status == OQ_OK)
        return finish_partial(&d->partial, blob, err);
    put_aside(&d->partial);
    return status;
}

static oq_status obtain_file(download *d, oq_error *err) {
    const oq_hub_source *source = d->source;
    oq_path blobs, blob;
    if (oq_directory_has(source->snapshot, d->name))
        return OQ_OK;
    OQ_TRY(oq_path_join(&blobs, source->cache->folder.text, "blobs", err));
    OQ_TRY(oq_path_join(&blob, blobs.text, d->facts.tag, err));
    bool is_new = !oq_is_file(blob.text);
    if (is_new)
        OQ_TRY(fetch_blob(d, blobs.text, blob.text, err));
    return oq_hub_link_blob(source->cache->folder.text, d->facts.tag, is_new, source->snapshot, d->name, err);
}

/* The lock only saves a second download, so without one (-1) the work goes on. Whatever the umask, the group may write
 * it, or huggingface_hub would fail for the cache's other users. */
static int open_lock(const download *d) {
    const char *locks = d->source->cache->locks.text;
    oq_path path;
    oq_error ignored;
    if (oq_make_directories(locks, &ignored) != OQ_OK ||
        oq_path_format(&path, &ignored, "%s/%s.lock", locks, d->facts.tag) != OQ_OK)
        return -1;
    int lock = oq_open(path.text, O_RDWR | O_CREAT | O_NOFOLLOW);
    if (lock < 0) /* another user's */
        return oq_open(path.text, O_RDONLY | O_NOFOLLOW);
    fchmod(lock, LOCK_MODE);
    return lock;
}

/* Polls, so that the wait can be cancelled. */
static oq_status wait_for_lock(const download *d, int lock, oq_error *err) {
    oq_path stage;
    OQ_TRY(oq_path_format(&stage, err, "waiting for another download of %s", d->name));
    while (flock(lock, LOCK_EX | LOCK_NB) != 0 && (errno == EWOULDBLOCK || errno == EINTR)) {
        OQ_TRY(oq_advance(d->source->http->progress, stage.text, 0, err));
        nanosleep(&(struct timespec){.tv_nsec = 100000000}, NULL);
    }
    return OQ_OK;
}

oq_status oq_hub_download(const oq_hub_source *source, const char *name, oq_error *err) {
    if (oq_directory_has(source->snapshot, name))
        return OQ_OK;
    download d = {.source = source, .name = name};
    OQ_TRY(oq_path_format(&d.stage, err, "downloading %s", name));
    OQ_TRY(oq_path_format(&d.url, err, "/%s/resolve/%s/", source->repository, source->commit));
    OQ_TRY(oq_url_append(&d.url, name, "-._/", err));
    OQ_TRY(send_request(&d, &(oq_http_request){0}, &d.facts, err));
    const char *tag = d.facts.tag;
    if (d.facts.size < 0 || !*tag || tag[strspn(tag, TAG_CHARACTERS)] != '\0')
        return OQ_FAIL(err, OQ_ERR_IO, "%s gave no usable ETag and size for %s; check HF_ENDPOINT and any proxy",
                       source->http->endpoint.origin.text, name);

    int lock = open_lock(&d);
    oq_status status = lock < 0 ? OQ_OK : wait_for_lock(&d, lock, err);
    if (status == OQ_OK)
        status = obtain_file(&d, err);
    if (lock >= 0)
        close(lock);
    return status;
}

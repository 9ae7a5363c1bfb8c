#include "lib/hub/http.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "lib/notify.h"

enum { MOST_REDIRECTS = 10, MOST_RETRIES = 5, MOST_STORAGE_RETRIES = 3 };
enum {
    CONNECT_SECONDS = 10,
    LOOKUP_SECONDS = 10,
    REPEATED_LOOKUP_SECONDS = 60,
    STALL_SECONDS = 30,
    MOST_SECONDS = 86400
};

/* ---- How long to wait before a request is sent again, by the rules of huggingface_hub ---- */

/* The seconds that a reply's headers ask for, or -1. */
typedef struct {
    long rate_limit, retry_after;
} asked_wait;

static long seconds_at(const char *text) {
    long seconds = isdigit((unsigned char)*text) ? strtol(text, NULL, 10) : -1;
    return seconds < INT32_MAX ? seconds : INT32_MAX - 1;
}

/* The number after `;key=` in the first item of a list, or -1. */
static long parameter(const char *item, char key) {
    for (const char *at = item; *(at += strcspn(at, ";,")) == ';';) {
        at += 1 + strspn(at + 1, " \t");
        const char *sign = *at == key ? at + 1 + strspn(at + 1, " \t") : "";
        if (*sign == '=')
            return seconds_at(sign + 1 + strspn(sign + 1, " \t"));
    }
    return -1;
}

/* From a value such as `"api";r=0;t=55`. A limit that has requests left asks for nothing. */
static long parse_rate_limit(const char *value) {
    long longest = -1;
    for (const char *item = value; item; item = strchr(item, ',')) {
        item += *item == ',';
        long reset = parameter(item, 'r') == 0 ? parameter(item, 't') : -1;
        longest = reset > longest ? reset : longest;
    }
    return longest;
}

/* From seconds, or a date. */
static long parse_retry_after(const char *value) {
    if (isdigit((unsigned char)*value))
        return seconds_at(value);
    time_t date = curl_getdate(value, NULL), now = time(NULL);
    return date > now ? (long)(date - now) : -1;
}

/* What the server asked for and a second more, or else 1, 2, 4 and from then on 8 seconds. */
static long retry_seconds(long code, asked_wait asked, int earlier_retries) {
    long seconds = code == 429 && asked.rate_limit >= 0 ? asked.rate_limit : asked.retry_after;
    return seconds >= 0 ? seconds + 1 : 1L << (earlier_retries < 3 ? earlier_retries : 3);
}

static double clock_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* Reports progress all the while, so that it can be cancelled. Signals do not shorten it. */
static oq_status wait_seconds(long seconds, const oq_progress *progress, const char *stage, double fraction,
                              oq_error *err) {
    double end = clock_seconds() + (double)seconds;
    while (clock_seconds() < end) {
        OQ_TRY(oq_advance(progress, stage, fraction, err));
        nanosleep(&(struct timespec){.tv_nsec = 100000000}, NULL);
    }
    return OQ_OK;
}

/* ---- Requests ---- */

/* One request and the redirects that follow from it. */
typedef struct {
    oq_http *http;
    oq_http_request *request;
    oq_http_reply *reply;
    bool tag_is_linked, size_is_linked; /* the X-Linked headers describe the file, the plain ones perhaps a redirect */
    bool body_started, is_retry;
    asked_wait asked;
    oq_status stopped; /* why a callback ended the transfer */
    oq_error *err;
} exchange;

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static bool is_web_address(const char *url) {
    return starts_with(url, "https://") || starts_with(url, "http://");
}

/* Scheme, host and port must all be the same. */
static bool is_on_endpoint(const oq_http *http, const char *url) {
    return starts_with(url, http->endpoint.origin.text) && url[strlen(http->endpoint.origin.text)] == '/';
}

static const char *after_header_name(const char *line, const char *name) {
    return strncasecmp(line, name, strlen(name)) == 0 ? line + strlen(name) + strspn(line + strlen(name), " \t") : NULL;
}

/* Copies the value, without quotes or a weak tag's mark, if `line` is the header `name`. */
static bool header_value(const char *line, const char *name, char *value, size_t capacity) {
    line = after_header_name(line, name);
    if (!line)
        return false;
    line += starts_with(line, "W/") ? 2 : 0;
    line += *line == '"';
    snprintf(value, capacity, "%.*s", (int)strcspn(line, "\"\r\n"), line);
    return true;
}

static size_t on_header(char *data, size_t one, size_t size, void *context) {
    (void)one;
    exchange *x = context;
    oq_http_reply *reply = x->reply;
    char line[256], number[32];
    snprintf(line, sizeof line, "%.*s", (int)size, data);
    header_value(line, "X-Error-Code:", reply->error_code, sizeof reply->error_code);
    x->tag_is_linked |= header_value(line, "X-Linked-Etag:", reply->tag, sizeof reply->tag);
    if (!x->tag_is_linked)
        header_value(line, "ETag:", reply->tag, sizeof reply->tag);
    bool linked = header_value(line, "X-Linked-Size:", number, sizeof number);
    if (linked || (!x->size_is_linked && header_value(line, "Content-Length:", number, sizeof number)))
        reply->size = strtoll(number, NULL, 10);
    x->size_is_linked |= linked;
    const char *limit = after_header_name(line, "RateLimit:"), *retry = after_header_name(line, "Retry-After:");
    if (limit && parse_rate_limit(limit) > x->asked.rate_limit)
        x->asked.rate_limit = parse_rate_limit(limit);
    if (retry)
        x->asked.retry_after = parse_retry_after(retry);
    return size;
}

static size_t on_body(char *data, size_t one, size_t size, void *context) {
    (void)one;
    exchange *x = context;
    long code = 0;
    curl_easy_getinfo(x->http->curl, CURLINFO_RESPONSE_CODE, &code);
    if (code != 200 && code != 206)
        return size;
    if (code == 200 && !x->body_started) /* the server ignored the range */
        x->request->offset = 0;
    x->body_started = true;
    x->stopped = x->request->sink(x->request->context, data, size, x->request->offset, x->err);
    x->request->offset += size;
    return x->stopped == OQ_OK ? size : 0;
}

static double fraction_of(const oq_http_request *request) {
    return request->size ? (double)request->offset / (double)request->size : 0;
}

static int on_progress(void *context, curl_off_t due, curl_off_t received, curl_off_t to_send, curl_off_t sent) {
    (void)due, (void)received, (void)to_send, (void)sent;
    exchange *x = context;
    if (x->stopped == OQ_OK)
        x->stopped = oq_advance(x->http->progress, x->request->stage, fraction_of(x->request), x->err);
    return x->stopped != OQ_OK;
}

oq_status oq_http_open(oq_http *http, const oq_progress *progress, oq_error *err) {
    *http = (oq_http){.progress = progress};
    OQ_TRY(oq_hub_read_endpoint(&http->endpoint, err));
    if (!*http->endpoint.login.text) /* a request has room for one of them */
        oq_hub_read_token(http->token, sizeof http->token);

    const char *authorities = oq_hub_setting("CURL_CA_BUNDLE"), *folder = oq_hub_setting("SSL_CERT_DIR");
    const char *origin = oq_hub_setting("HF_HUB_USER_AGENT_ORIGIN");
    char agent[256] = "omniq/" OQ_VERSION;
    if (origin)
        snprintf(agent, sizeof agent, "omniq/" OQ_VERSION "; origin/%.*s", (int)strcspn(origin, "\r\n"), origin);
    if (!authorities)
        authorities = oq_hub_setting("SSL_CERT_FILE");
    CURL *curl = http->curl = curl_easy_init();
    if (!curl || curl_easy_setopt(curl, CURLOPT_USERAGENT, agent) ||
        (authorities && curl_easy_setopt(curl, CURLOPT_CAINFO, authorities)) ||
        (!authorities && folder && curl_easy_setopt(curl, CURLOPT_CAPATH, folder)) ||
        curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L) ||
        curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 256L * 1024) ||
        curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L) ||
        curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header) ||
        curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body) ||
        curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress))
        return OQ_FAIL(err, OQ_ERR_IO, "cannot set up libcurl for the download");
    if (*http->endpoint.login.text && !(http->login = curl_easy_unescape(curl, http->endpoint.login.text, 0, NULL)))
        return OQ_NO_MEMORY(err);
    return OQ_OK;
}

void oq_http_close(oq_http *http) {
    curl_easy_cleanup(http->curl);
    curl_free(http->login);
    http->curl = http->login = NULL;
}

oq_status oq_url_append(oq_path *url, const char *text, const char *unreserved, oq_error *err) {
    for (; *text; text++)
        OQ_TRY(isalnum((unsigned char)*text) || strchr(unreserved, *text)
                   ? oq_path_format(url, err, "%s%c", url->text, *text)
                   : oq_path_format(url, err, "%s%%%02X", url->text, (unsigned char)*text));
    return OQ_OK;
}

/* A file's contents have one limit, and questions about files another. */
static bool set_timeouts(const exchange *x) {
    bool is_lookup = !x->request->size;
    const char *setting = oq_hub_setting(is_lookup ? "HF_HUB_ETAG_TIMEOUT" : "HF_HUB_DOWNLOAD_TIMEOUT");
    long given = setting ? strtol(setting, NULL, 10) : 0;
    given = given < MOST_SECONDS ? given : MOST_SECONDS;
    long stall = given > 0 ? given : is_lookup ? LOOKUP_SECONDS : STALL_SECONDS;
    if (is_lookup && x->is_retry && stall < REPEATED_LOOKUP_SECONDS)
        stall = REPEATED_LOOKUP_SECONDS;
    return !curl_easy_setopt(x->http->curl, CURLOPT_CONNECTTIMEOUT, given > 0 ? given : (long)CONNECT_SECONDS) &&
           !curl_easy_setopt(x->http->curl, CURLOPT_LOW_SPEED_TIME, stall);
}

/* libcurl reads every proxy variable but HTTP_PROXY in capitals. */
static bool set_route(const oq_http *http, const char *url) {
    const char *proxy = starts_with(url, "http:") && !getenv("http_proxy") ? oq_hub_setting("HTTP_PROXY") : NULL;
    const char *login = is_on_endpoint(http, url) ? http->login : NULL;
    return !curl_easy_setopt(http->curl, CURLOPT_URL, url) && !curl_easy_setopt(http->curl, CURLOPT_PROXY, proxy) &&
           !curl_easy_setopt(http->curl, CURLOPT_USERPWD, login);
}

static CURLcode perform(exchange *x, const char *url) {
    CURL *curl = x->http->curl;
    char authorization[sizeof x->http->token + 32], range[32];
    snprintf(authorization, sizeof authorization, "Authorization: Bearer %s", x->http->token);
    snprintf(range, sizeof range, "%" PRIu64 "-", x->request->offset);
    bool authorize = x->http->token[0] && is_on_endpoint(x->http, url);
    if (!x->tag_is_linked)
        x->reply->tag[0] = '\0';
    if (!x->size_is_linked)
        x->reply->size = -1;
    x->asked = (asked_wait){-1, -1};

    struct curl_slist *headers = curl_slist_append(NULL, "Accept-Encoding: identity");
    CURLcode result = CURLE_OUT_OF_MEMORY;
    if (headers && (!authorize || curl_slist_append(headers, authorization)) && set_route(x->http, url) &&
        set_timeouts(x) && !curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers) &&
        !curl_easy_setopt(curl, x->request->sink ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L) &&
        !curl_easy_setopt(curl, CURLOPT_RANGE, x->request->offset ? range : NULL) &&
        !curl_easy_setopt(curl, CURLOPT_HEADERDATA, x) && !curl_easy_setopt(curl, CURLOPT_WRITEDATA, x) &&
        !curl_easy_setopt(curl, CURLOPT_XFERINFODATA, x) && !curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L))
        result = curl_easy_perform(curl);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &x->reply->code);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 1L); /* x is about to go */
    curl_slist_free_all(headers);
    return result;
}

static bool was_reached(const exchange *x, CURLcode result) {
    curl_off_t connected_after = 0;
    curl_easy_getinfo(x->http->curl, CURLINFO_CONNECT_TIME_T, &connected_after);
    return x->reply->code || (connected_after && (result == CURLE_OPERATION_TIMEDOUT || result == CURLE_GOT_NOTHING ||
                                                  result == CURLE_RECV_ERROR));
}

static bool proxy_refused(const exchange *x) {
    long tunnel = 0;
    curl_easy_getinfo(x->http->curl, CURLINFO_HTTP_CONNECTCODE, &tunnel);
    return tunnel == 407 || x->reply->code == 407;
}

/* Redirects are followed here, not by libcurl, to decide at each one whether the token goes along. */
static oq_status follow(exchange *x, bool *may_pass) {
    char url[16384]; /* signed addresses are long */
    oq_path first;
    const char *next = first.text;
    *may_pass = false;
    if (oq_path_format(&first, x->err, "%s%s", x->http->endpoint.base.text, x->request->path) != OQ_OK)
        return OQ_FAIL(x->err, OQ_ERR_IO, "the address is too long");
    for (int hop = 0; hop <= MOST_REDIRECTS; hop++) {
        if (!is_web_address(next) || (starts_with(first.text, "https:") && !starts_with(next, "https:")) ||
            (size_t)snprintf(url, sizeof url, "%s", next) >= sizeof url)
            return OQ_FAIL(x->err, OQ_ERR_IO, "the server redirected to an unsafe address");
        CURLcode result = perform(x, url);
        OQ_TRY(x->stopped);
        long code = x->reply->code;
        if (result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE)
            return OQ_FAIL(x->err, OQ_ERR_IO, "%s (CURL_CA_BUNDLE names the certificates to trust)",
                           curl_easy_strerror(result));
        if (proxy_refused(x))
            return OQ_FAIL(x->err, OQ_ERR_IO, "the proxy wants another user or password (HTTP status 407)");
        if (result != CURLE_OK) {
            *may_pass = x->request->retry_policy == OQ_RETRY || x->is_retry || was_reached(x, result);
            return OQ_FAIL(x->err, OQ_ERR_IO, "%s", curl_easy_strerror(result));
        }
        if (code == 200 || code == 206)
            return OQ_OK;
        if (curl_easy_getinfo(x->http->curl, CURLINFO_REDIRECT_URL, &next) != CURLE_OK || !next) {
            *may_pass = code == 408 || code == 429 || code >= 500;
            return OQ_FAIL(x->err, OQ_ERR_IO, "HTTP status %ld%s", code, code == 429 ? " (too many requests)" : "");
        }
        if (!x->request->sink && x->tag_is_linked && x->size_is_linked)
            return OQ_OK;
    }
    return OQ_FAIL(x->err, OQ_ERR_IO, "too many redirects");
}

/* huggingface_hub gives up at once on a server's error for a file's contents. */
static int most_retries(const exchange *x) {
    if (x->request->retry_policy == OQ_TRY_ONCE)
        return 0;
    return x->request->size && x->reply->code >= 500 && x->asked.retry_after < 0 ? MOST_STORAGE_RETRIES : MOST_RETRIES;
}

oq_status oq_http_send(oq_http *http, oq_http_request *request, oq_http_reply *reply, oq_error *err) {
    uint64_t furthest = request->offset;
    for (int retries = 0;; retries++) {
        *reply = (oq_http_reply){0};
        if (!request->size) /* only a file of known size is sure to be the same the next time */
            request->offset = 0;
        exchange x = {.http = http, .request = request, .reply = reply, .is_retry = retries > 0, .err = err};
        bool may_pass;
        oq_status status = follow(&x, &may_pass);
        if (request->size &&
            request->offset > furthest) { /* a transfer that gains ground may take any number of tries */
            furthest = request->offset;
            retries = 0;
        }
        if (status == OQ_OK || !may_pass || retries >= most_retries(&x))
            return status;
        long seconds = retry_seconds(reply->code, x.asked, retries);
        oq_note(http->progress, "%s: %s; trying again in %ld s (%d of %d)", request->stage, err->message, seconds,
                retries + 1, most_retries(&x));
        OQ_TRY(wait_seconds(seconds, http->progress, request->stage, fraction_of(request), err));
    }
}

oq_status oq_http_explain(const oq_http *http, const oq_http_reply *reply, const char *repository, const char *what,
                          oq_error *err) {
    const char *endpoint = http->endpoint.origin.text;
    const char *token_advice =
        *http->endpoint.login.text
            ? "check the user and the password in HF_ENDPOINT, which are sent in place of a token"
            : oq_hub_token_advice(*http->token);
    if (strcmp(reply->error_code, "GatedRepo") == 0)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s is gated: accept its terms at %s/%s, and %s", repository, endpoint,
                       repository, token_advice);
    if (strcmp(reply->error_code, "RevisionNotFound") == 0 || strcmp(reply->error_code, "EntryNotFound") == 0)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s has no %s; check --revision against %s/%s", repository, what, endpoint,
                       repository);
    if (reply->code == 401 || reply->code == 403 || reply->code == 404)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "%s is neither a directory here nor a model that %s will serve (HTTP status %ld for %s); check "
                       "the spelling, and if the model is private, %s",
                       repository, endpoint, reply->code, what, token_advice);
    return OQ_FAIL(err, OQ_ERR_IO, "cannot fetch %s of %s from %s: %s; run the command again to resume%s", what,
                   repository, endpoint, err->message,
                   reply->code == 429 && !*http->token ? ", and set HF_TOKEN for a higher limit" : "");
}

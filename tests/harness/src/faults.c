/* Preloaded into nodes under test, to inject faults without a hook in the product.
 *
 *   FAULTS_SOURCE  connections come from this address, so that a proxy can tell who is calling
 *   FAULTS_DIR     while DIR/hang exists, disk writes block; DIR/synced lists each sync and truncation
 *                  writes to paths that contain the text in DIR/full fail for want of space
 *                  the next sync of a path with the text in DIR/crash kills the process; in DIR/pause, stops it
 *                  fsync and fdatasync fail with EIO for paths that contain the text in DIR/fail-sync, while it exists
 *                  the next sync of a path with the text in DIR/fail-sync-once fails so too, and removes that file
 *                  DIR/failed-syncs lists the path of each sync that was made to fail
 *                  while DIR/slow-reads exists, each pread of a table file takes a millisecond longer;
 *                  DIR/reads-at-once then gets a line whenever more of them overlap than ever before
 *                  connections to the addresses in DIR/refuse, each between spaces, are refused
 *   FAULTS_BEHIND  the port that nodes have behind their proxies. Where nobody has it, the proxy seems to refuse too
 *   FAULTS_CRASH   "N:text" kills the process at its Nth rename, unlink or sync of a path with that text
 *   FAULTS_SKEW    seconds to add to the wall clock
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) static __typeof__(name) *real; if (!real) real = dlsym(RTLD_NEXT, #name)

static void maybe_hang(void) {
    char path[4096];
    snprintf(path, sizeof path, "%s/hang", getenv("FAULTS_DIR"));
    while (access(path, F_OK) == 0) usleep(10000);
}

static void maybe_crash(const char *path) {
    static int steps;
    const char *plan = getenv("FAULTS_CRASH");
    if (plan && strstr(path, strchr(plan, ':') + 1) && __sync_add_and_fetch(&steps, 1) == atoi(plan)) {
        kill(getpid(), SIGKILL);
        pause();
    }
}

static void path_of(int fd, char path[4096]) {
    char link[64];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, path, 4095);
    path[length < 0 ? 0 : length] = 0;
}

static void control_file(const char *name, char path[4096]) {
    snprintf(path, 4096, "%s/%s", getenv("FAULTS_DIR"), name);
}

/* Returns whether DIR/name exists and holds a text. */
static int read_plan(const char *name, char text[4096]) {
    char path[4096];
    control_file(name, path);
    int plan = open(path, O_RDONLY);
    if (plan < 0) return 0;
    ssize_t length = read(plan, text, 4095);
    close(plan);
    text[length < 0 ? 0 : length] = 0;
    return length > 0;
}

static int is_planned(const char *name, const char *path) {
    char text[4096];
    return read_plan(name, text) && strstr(path, text);
}

/* Of several threads, only the one that removes the plan meets the fault. */
static int use_up_plan(const char *name, const char *path) {
    char plan[4096];
    control_file(name, plan);
    return is_planned(name, path) && unlink(plan) == 0;
}

static int is_full(int fd) {
    char path[4096], text[4096];
    if (!read_plan("full", text)) return 0;
    path_of(fd, path);
    errno = ENOSPC;
    return strstr(path, text) != NULL;
}

static int must_fail_sync(const char *path) {
    char journal[4096];
    if (!is_planned("fail-sync", path) && !use_up_plan("fail-sync-once", path)) return 0;
    control_file("failed-syncs", journal);
    int out = open(journal, O_WRONLY | O_CREAT | O_APPEND, 0644);
    dprintf(out, "%s\n", path);
    close(out);
    return 1;
}

static struct statx look_at(int fd) {
    struct statx file = {0};
    statx(fd, "", AT_EMPTY_PATH, STATX_BASIC_STATS | STATX_BTIME, &file);
    return file;
}

/* A file goes by its inode and birth time, which outlast a rename and are never reused. */
static void note(const char *event, struct statx file) {
    char journal[4096];
    if (!S_ISREG(file.stx_mode)) return;
    control_file("synced", journal);
    int out = open(journal, O_WRONLY | O_CREAT | O_APPEND, 0644);
    dprintf(out, "%s %llu %llu-%lld.%u\n", event, file.stx_size, file.stx_ino, file.stx_btime.tv_sec, file.stx_btime.tv_nsec);
    close(out);
}

int ftruncate64(int fd, off64_t length) {
    REAL(ftruncate64);
    int result = real(fd, length);
    if (result == 0) note("cut", look_at(fd));
    return result;
}

static int tracked_sync(int fd, int (*sync)(int)) {
    char path[4096];
    maybe_hang();
    path_of(fd, path);
    maybe_crash(path);
    if (use_up_plan("crash", path)) raise(SIGKILL);
    if (use_up_plan("pause", path)) raise(SIGSTOP);
    if (must_fail_sync(path)) {
        errno = EIO;
        return -1;
    }
    struct statx before = look_at(fd);
    int result = sync(fd);
    if (result == 0) note("sync", before);
    return result;
}

int fsync(int fd) { REAL(fsync); return tracked_sync(fd, real); }
int fdatasync(int fd) { REAL(fdatasync); return tracked_sync(fd, real); }
int rename(const char *from, const char *to) { REAL(rename); maybe_crash(from); return real(from, to); }
int unlink(const char *path) { REAL(unlink); maybe_crash(path); return real(path); }

int unlinkat(int dir, const char *name, int flags) {
    REAL(unlinkat);
    char path[4096];
    path_of(dir, path);
    maybe_crash(path);
    return real(dir, name, flags);
}

ssize_t pwrite64(int fd, const void *bytes, size_t count, off64_t offset) {
    REAL(pwrite64);
    maybe_hang();
    if (!is_full(fd)) return real(fd, bytes, count, offset);
    /* Part of it still fits. */
    real(fd, bytes, count / 2, offset);
    errno = ENOSPC;
    return -1;
}

static void maybe_delay_read(void) {
    static int reading, most;
    char path[4096];
    control_file("slow-reads", path);
    if (access(path, F_OK) != 0) return;
    int count = __sync_add_and_fetch(&reading, 1);
    if (count > most) {
        most = count;
        control_file("reads-at-once", path);
        int out = open(path, O_WRONLY | O_CREAT | O_APPEND, 0644);
        dprintf(out, "%d\n", count);
        close(out);
    }
    usleep(1000);
    __sync_sub_and_fetch(&reading, 1);
}

/* RocksDB reads its table files with this. Rust calls pread64. */
ssize_t pread(int fd, void *bytes, size_t count, off_t offset) {
    REAL(pread);
    maybe_delay_read();
    return real(fd, bytes, count, offset);
}

ssize_t write(int fd, const void *bytes, size_t count) { REAL(write); return is_full(fd) ? -1 : real(fd, bytes, count); }

static int is_refused(struct sockaddr_in address) {
    char host[INET_ADDRSTRLEN], name[32];
    int port = ntohs(address.sin_port), on = 1;
    snprintf(name, sizeof name, " %s:%d ", inet_ntop(AF_INET, &address.sin_addr, host, sizeof host), port);
    char refused[4096];
    if (read_plan("refuse", refused) && strstr(refused, name)) return 1;
    int is_s3 = (ntohl(address.sin_addr.s_addr) & 0xff) == 50;
    if (port != 9120 || is_s3 || !getenv("FAULTS_BEHIND")) return 0;
    /* Binding fails while someone listens, and keeps nobody from starting to. */
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    address.sin_port = htons(atoi(getenv("FAULTS_BEHIND")));
    setsockopt(probe, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    int is_free = bind(probe, (struct sockaddr *)&address, sizeof address) == 0;
    close(probe);
    return is_free;
}

int connect(int fd, const struct sockaddr *address, socklen_t length) {
    REAL(connect);
    if (address->sa_family == AF_INET && is_refused(*(struct sockaddr_in *)address)) {
        errno = ECONNREFUSED;
        return -1;
    }
    struct sockaddr_in source = {.sin_family = AF_INET};
    if (address->sa_family == AF_INET && inet_aton(getenv("FAULTS_SOURCE"), &source.sin_addr))
        bind(fd, (struct sockaddr *)&source, sizeof source);
    return real(fd, address, length);
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    REAL(clock_gettime);
    int result = real(clock, time);
    if (clock == CLOCK_REALTIME && getenv("FAULTS_SKEW")) time->tv_sec += atoi(getenv("FAULTS_SKEW"));
    return result;
}

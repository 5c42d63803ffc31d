#define _GNU_SOURCE
#include "machine.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static char *path(const char *name) {
    static __thread char buffer[PATH_MAX];
    snprintf(buffer, sizeof buffer, "%s/%s", getenv("CUDA_SIM") ?: "/nonexistent", name);
    return buffer;
}

bool is_set(const char *setting) { return access(path(setting), F_OK) == 0; }

uint64_t number(const char *setting) {
    unsigned long long value = 0;
    FILE *file = fopen(path(setting), "re");
    if (!file) return 0;
    if (fscanf(file, "%llu", &value) != 1) value = 0;
    fclose(file);
    return value;
}

const char *of_gpu(const char *setting, int gpu) {
    static __thread char name[TEXT_BYTES];
    snprintf(name, sizeof name, "%s%d", setting, gpu);
    return name;
}

void wait_while(const char *setting) {
    while (is_set(setting)) usleep(2000);
}

int gpu_count(void) {
    uint64_t count = number("count");
    return count < MOST_GPUS ? count : MOST_GPUS;
}

uint64_t gpu_bytes(void) { return number("total"); }

bool is_denied(int gpu) { return access(path(of_gpu("nvidia", gpu)), R_OK) != 0 && errno == EPERM; }

const char *gpu_uuid(int gpu) {
    static __thread char text[TEXT_BYTES];
    snprintf(text, sizeof text, "GPU-%d0000000-5a5a-5a5a-5a5a-5a5a5a5a5a5a", gpu);
    return text;
}

const char *gpu_name(int gpu) {
    return is_set("mixed") ? of_gpu("Simulated GPU model ", gpu) : "Simulated GPU";
}

void unlock_and_close(int fd) {
    /* Another thread may be forking, and a close alone would leave the lock with its child. */
    flock(fd, LOCK_UN);
    close(fd);
}

int lock_machine(void) {
    int fd = open(path("."), O_RDONLY | O_CLOEXEC);
    while (flock(fd, LOCK_EX) != 0 && errno == EINTR) continue;
    return fd;
}

static bool is_alive(uint32_t pid) {
    char name[64], target[1];
    snprintf(name, sizeof name, "/proc/%u/exe", pid);
    /* A zombie has no executable, and another user's process refuses to name its own. */
    return readlink(name, target, 1) > 0 || errno == EACCES;
}

static void list(struct usage *usage, uint32_t pid, uint64_t bytes) {
    uint32_t at = 0;
    while (at < usage->count && usage->processes[at].pid != pid) at++;
    if (at == MOST_PROCESSES) return;
    if (at == usage->count) usage->processes[usage->count++] = (struct process){pid, 0, ~0u, ~0u};
    usage->processes[at].bytes += bytes;
}

static void count_allocation(struct usage *usage, const char *name, uint32_t pid) {
    int fd = open(path(name), O_RDONLY | O_CLOEXEC);
    if (fd < 0) return;
    /* Shared, so that two surveys do not take each other for the holder. */
    bool is_held = flock(fd, LOCK_SH | LOCK_NB) != 0;
    uint64_t bytes = lseek(fd, 0, SEEK_END);
    unlock_and_close(fd);

    if (is_held || is_set("late") || is_set("numa")) usage->used += bytes;
    else unlink(path(name));
    if (is_held && is_alive(pid)) list(usage, pid, bytes);
}

void survey(int gpu, struct usage *usage) {
    usage->used = number("reserved");
    usage->count = 0;
    DIR *folder = opendir(path("."));
    if (!folder) return;
    for (struct dirent *entry; (entry = readdir(folder));) {
        int on, pid;
        if (sscanf(entry->d_name, "alloc-%d-%d-", &on, &pid) == 2 && on == gpu)
            count_allocation(usage, entry->d_name, pid);
    }
    closedir(folder);
    if (gpu != 0) return;
    uint64_t foreign = number("foreign");
    usage->used += foreign + number("display");
    if (foreign) list(usage, FOREIGN_PID, foreign);
}

int hold(int gpu, uint64_t bytes) {
    /* A process that uses CUDA keeps a device of this name open. */
    static int uvm = -1;
    if (uvm < 0) uvm = open(path("nvidia-uvm"), O_RDONLY | O_CREAT | O_CLOEXEC, 0644);

    char draft[PATH_MAX], name[TEXT_BYTES];
    strcpy(draft, path("draft-XXXXXX"));
    int fd = mkostemp(draft, O_CLOEXEC);
    if (fd < 0) return -1;
    snprintf(name, sizeof name, "alloc-%d-%d%s", gpu, getpid(), strrchr(draft, '-'));
    /* It gets its name last, since a survey removes an allocation that nobody holds. */
    if (flock(fd, LOCK_EX) || fchmod(fd, 0644) || ftruncate(fd, bytes) || rename(draft, path(name))) {
        close(fd);
        return -1;
    }
    return fd;
}

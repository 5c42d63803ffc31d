/* libcuda.so.1: which GPUs a process sees, and its context on each. */
#define _GNU_SOURCE
#include "driver.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CONTEXT_BYTES (400 * MIB)
enum { PROHIBITED = 2, EXCLUSIVE_PROCESS = 3 };

static struct context {
    bool is_active, has_grown;
    /* One allocation stands for the context and all its memory. */
    int fd;
    uint64_t bytes;
} contexts[MOST_GPUS];

/* The process that initialised CUDA. Its forked children cannot use it. */
static pid_t owner;
static int device_count, gpus[MOST_GPUS], lasting_error;
static __thread int current;

/* ---- Visible GPUs ---- */

/* CUDA numbers GPUs fastest first, unless it is told to follow the bus as NVML does. */
static int in_cuda_order(int order[MOST_GPUS]) {
    bool by_bus = !is_set("mixed") || strcmp(getenv("CUDA_DEVICE_ORDER") ?: "", "PCI_BUS_ID") == 0;
    int count = 0, all = gpu_count();
    for (int at = 0; at < all; at++) {
        int gpu = by_bus ? at : all - 1 - at;
        if (!is_denied(gpu)) order[count++] = gpu;
    }
    return count;
}

/* The GPU that a number or the start of a UUID names, or -1. */
static int named(const char *name, const int *order, int count) {
    char *end;
    long index = strtol(name, &end, 10);
    if (end != name) return index >= 0 && index < count ? order[index] : -1;
    name += strspn(name, " ");
    size_t length = strlen(name);
    for (int at = 0; at < count && length > strlen("GPU-"); at++)
        if (strncmp(name, gpu_uuid(order[at]), length) == 0) return order[at];
    return -1;
}

/* How many there are, or -1 if one is named twice. The list ends at a name that names none. */
static int find_visible(int visible[MOST_GPUS]) {
    const char *variable = getenv("CUDA_VISIBLE_DEVICES");
    if (!variable) return in_cuda_order(visible);
    int order[MOST_GPUS], all = in_cuda_order(order), count = 0;
    for (char *names = strdupa(variable); names;) {
        int gpu = named(strsep(&names, ","), order, all);
        if (gpu < 0) break;
        for (int at = 0; at < count; at++)
            if (visible[at] == gpu) return -1;
        visible[count++] = gpu;
    }
    return count;
}

int sim_gpu(int device) {
    int now[MOST_GPUS], count = owner ? device_count : find_visible(now);
    return device < 0 || device >= count ? -1 : owner ? gpus[device] : now[device];
}

int cuInit(unsigned flags) {
    if (!owner) {
        device_count = find_visible(gpus);
        owner = getpid();
    }
    if (owner != getpid()) return NOT_INITIALIZED;
    return device_count > 0 ? SUCCESS : device_count ? INVALID_DEVICE : NO_DEVICE;
}

int cuDriverGetVersion(int *version) {
    *version = 13000;
    return SUCCESS;
}

static int check(int device) {
    if (owner != getpid()) return NOT_INITIALIZED;
    return device < 0 || device >= device_count ? INVALID_DEVICE : SUCCESS;
}

int cuDeviceGetCount(int *count) {
    if (owner != getpid() || device_count <= 0) return NOT_INITIALIZED;
    *count = device_count;
    return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return check(ordinal);
}

int cuDeviceGetUuid(char uuid[16], int device) {
    int code = check(device);
    if (code) return code;
    memset(uuid, 0, 4);
    memset(uuid + 4, 0x5a, 12);
    uuid[0] = gpus[device] << 4;
    return SUCCESS;
}

/* ---- Contexts ---- */

static bool mode_refuses(int gpu, const struct usage *usage) {
    int mode = number(of_gpu("mode-", gpu));
    /* MPS clients share the one context of their server. */
    if (mode != EXCLUSIVE_PROCESS || is_set("mps")) return mode == PROHIBITED;
    for (uint32_t at = 0; at < usage->count; at++)
        if (usage->processes[at].pid != (uint32_t)getpid()) return true;
    return false;
}

/* Call it with the machine locked, which excludes this process's other threads too. */
static int resize(int device, int64_t change) {
    struct context *context = &contexts[device];
    struct usage usage;
    int gpu = gpus[device];
    survey(gpu, &usage);
    if (!context->is_active && mode_refuses(gpu, &usage)) return DEVICE_UNAVAILABLE;
    if (change > 0 && (is_set("full") || usage.used + change > gpu_bytes())) return OUT_OF_MEMORY;
    if (!context->is_active) {
        if ((context->fd = hold(gpu, change)) < 0) return UNKNOWN;
        context->is_active = true;
    }
    /* An allocation that nobody holds stays used for as long as the driver is late. */
    if (change < 0 && is_set("late")) unlock_and_close(hold(gpu, -change));
    context->bytes += change;
    return ftruncate(context->fd, context->bytes) ? UNKNOWN : SUCCESS;
}

int sim_charge(int device, int64_t bytes) {
    int lock = lock_machine(), code = resize(device, bytes);
    unlock_and_close(lock);
    return code;
}

static int retain(int device) {
    int code = check(device) ?: lasting_error;
    if (code || contexts[device].is_active) return code;
    int lock = lock_machine();
    if (!contexts[device].is_active) code = resize(device, CONTEXT_BYTES);
    unlock_and_close(lock);
    return code;
}

int sim_current(void) { return current; }

int sim_use(int device) {
    int code = cuInit(0) ?: check(device);
    if (code) return code;
    current = device;
    return retain(device);
}

int sim_lasting_error(void) { return lasting_error; }

int cuDevicePrimaryCtxRetain(void **context, int device) {
    int code = retain(device);
    if (!code) *context = &contexts[device];
    return code;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    int code = check(device);
    *flags = 0;
    *is_active = !code && contexts[device].is_active;
    return code;
}

/* A retained context is not current until it is set. */
static __thread bool has_set_context;

int cuCtxSetCurrent(void *context) {
    has_set_context = context != NULL;
    if (context) current = (struct context *)context - contexts;
    return SUCCESS;
}

int cuCtxGetCurrent(void **context) {
    *context = contexts[current].is_active ? &contexts[current] : NULL;
    return SUCCESS;
}

int cuCtxSynchronize(void) { return has_set_context ? lasting_error : INVALID_CONTEXT; }

int cuMemAlloc_v2(void **out, size_t bytes) { return cuCtxSynchronize() ?: sim_allocate(out, bytes); }

/* Only the probe of `gpud doctor` calls it, and never reads. Writing would take a GiB of the host. */
int cuMemsetD8_v2(void *at) { return sim_place(at) >= 0 ? SUCCESS : INVALID_VALUE; }

/* ---- For cpu_kernels.py ---- */

int sim_launch(int device) {
    int code = retain(device);
    if (code || contexts[device].has_grown) return code;
    code = sim_charge(device, number("context_growth"));
    contexts[device].has_grown = !code;
    return code;
}

void sim_fail_assertion(void) { lasting_error = DEVICE_ASSERT; }

/* ---- For tests without torch ---- */

/* Holds exactly so many bytes, with no context and whether or not they fit. It returns the
 * descriptor that holds them, or a code negated. */
int sim_take(int gpu, uint64_t bytes) {
    struct usage usage;
    if (gpu < 0 || gpu >= gpu_count()) return -INVALID_DEVICE;
    survey(gpu, &usage);
    if (mode_refuses(gpu, &usage)) return -DEVICE_UNAVAILABLE;
    int fd = hold(gpu, bytes);
    return fd < 0 ? -UNKNOWN : fd;
}

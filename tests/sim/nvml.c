/* libnvidia-ml.so.1: the queries that gpud and torch make. A handle is a GPU's index plus one. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

enum {
    SUCCESS = 0,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    NO_PERMISSION = 4,
    NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7,
    GPU_LOST = 15,
    VERSION_MISMATCH = 25,
};

typedef uintptr_t handle;
static int gpu_of(handle device) { return device - 1; }

/* ---- The library ---- */

int nvmlInit_v2(void) {
    wait_while("slow_init");
    return number("init_error");
}
int nvmlInit(void) { return nvmlInit_v2(); }
int nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }
int nvmlShutdown(void) { return SUCCESS; }

static int answer(char *text, unsigned size, const char *value) {
    return (unsigned)snprintf(text, size, "%s", value) < size ? SUCCESS : INSUFFICIENT_SIZE;
}

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    return answer(text, size, is_set("early_535") ? "535.54.03" : "580.00");
}

/* torch looks these up at once, and calls them only for NVLink. */
int nvmlSystemGetCudaDriverVersion_v2(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV(void) { return NOT_SUPPORTED; }

/* ---- Devices ---- */

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = gpu_count();
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *device) {
    if (index >= (unsigned)gpu_count()) return INVALID_ARGUMENT;
    if (is_denied(index)) return NO_PERMISSION;
    *device = index + 1;
    return SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, handle *device) {
    for (int gpu = 0; gpu < gpu_count(); gpu++)
        if (strcmp(uuid, gpu_uuid(gpu)) == 0) return nvmlDeviceGetHandleByIndex_v2(gpu, device);
    return NOT_FOUND;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, handle *device) {
    unsigned bus;
    if (sscanf(address, "%*x:%x", &bus) != 1) return INVALID_ARGUMENT;
    return nvmlDeviceGetHandleByIndex_v2(bus, device);
}

int nvmlDeviceGetUUID(handle device, char *text, unsigned size) {
    return answer(text, size, gpu_uuid(gpu_of(device)));
}

int nvmlDeviceGetName(handle device, char *text, unsigned size) {
    return answer(text, size, gpu_name(gpu_of(device)));
}

int nvmlDeviceGetCudaComputeCapability(handle device, int *major, int *minor) {
    *major = 8, *minor = 0;
    return SUCCESS;
}

int nvmlDeviceGetMigMode(handle device, unsigned *current, unsigned *pending) {
    *current = *pending = gpu_of(device) == 0 && is_set("mig");
    return SUCCESS;
}

int nvmlDeviceGetComputeMode(handle device, unsigned *mode) {
    *mode = number(of_gpu("mode-", gpu_of(device)));
    return SUCCESS;
}

int nvmlDeviceGetDisplayActive(handle device, unsigned *is_active) {
    *is_active = gpu_of(device) == 0 && number("display") > 0;
    return SUCCESS;
}

int nvmlDeviceGetNumaNodeId(handle device, unsigned *node) {
    if (!is_set("numa")) return NOT_SUPPORTED;
    *node = gpu_of(device) + 1;
    return SUCCESS;
}

/* ---- Memory ---- */

static int read_usage(handle device, struct usage *usage) {
    wait_while("hang");
    if (is_set(of_gpu("lost-", gpu_of(device)))) return GPU_LOST;
    survey(gpu_of(device), usage);
    return SUCCESS;
}

struct memory {
    uint32_t version;
    uint64_t total, reserved, free, used;
};

int nvmlDeviceGetMemoryInfo_v2(handle device, struct memory *memory) {
    struct usage usage;
    if (memory->version != (sizeof *memory | 2 << 24)) return VERSION_MISMATCH;
    int code = read_usage(device, &usage);
    if (code) return code;
    if (is_set("no_memory")) return NOT_SUPPORTED;
    memory->total = gpu_bytes();
    memory->reserved = number("reserved");
    memory->used = usage.used;
    memory->free = usage.used < memory->total ? memory->total - usage.used : 0;
    return SUCCESS;
}

/* ---- Processes ---- */

enum list { COMPUTE, GRAPHICS, MPS };

static int list_processes(enum list list, handle device, uint32_t *count, struct process *out) {
    struct usage usage;
    int code = read_usage(device, &usage);
    if (code) return code;
    if (list == GRAPHICS) {
        usage.processes[0] = (struct process){DISPLAY_PID, number("display"), ~0u, ~0u};
        usage.count = gpu_of(device) == 0 && usage.processes[0].bytes > 0;
    } else if ((list == MPS) != is_set("mps")) {
        usage.count = 0;
    }

    uint32_t room = *count;
    *count = 0;
    for (struct process *each = usage.processes; each < usage.processes + usage.count; each++) {
        bool is_local = each->pid < DISPLAY_PID;
        if (each->pid != FOREIGN_PID && is_set("hide_pids")) continue;
        if (is_local && is_set("host_pids")) each->pid += FOREIGN_PID;
        if (is_set("no_bytes")) each->bytes = ~0ULL;
        if (*count < room) out[*count] = *each;
        ++*count;
    }
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

/* The third version of an early 535 driver overruns its caller's buffer. */
#define PROCESS_QUERIES(name, list)                                      \
    int name##_v2(handle device, uint32_t *count, struct process *out) { \
        return list_processes(list, device, count, out);                 \
    }                                                                    \
    int name##_v3(handle device, uint32_t *count, struct process *out) { \
        if (is_set("early_535")) abort();                                \
        return list_processes(list, device, count, out);                 \
    }

PROCESS_QUERIES(nvmlDeviceGetComputeRunningProcesses, COMPUTE)
PROCESS_QUERIES(nvmlDeviceGetGraphicsRunningProcesses, GRAPHICS)
PROCESS_QUERIES(nvmlDeviceGetMPSComputeRunningProcesses, MPS)

/* torch asks this first version only to add other processes to an out-of-memory message. */
int nvmlDeviceGetComputeRunningProcesses(handle device, uint32_t *count) {
    *count = 0;
    return SUCCESS;
}

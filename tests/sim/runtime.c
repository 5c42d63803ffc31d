/* libcudart.so.13: the calls that torch makes outside its kernels. All work is done at once, so
 * streams and events have nothing to wait for. A function leaves out the last arguments where it
 * ignores them. Those that are not here answer "not supported". */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <driver_types.h>

#include "driver.h"

enum { VERSION = 13000, LEAST_PRIORITY = 0, GREATEST_PRIORITY = -5 };

/* ---- Errors ---- */

static __thread int last_error;

static int noted(int code) {
    if (code) last_error = code;
    return code;
}

static int with_context(void) { return noted(sim_use(sim_current())); }

int cudaPeekAtLastError(void) { return sim_lasting_error() ?: last_error; }

int cudaGetLastError(void) {
    int code = cudaPeekAtLastError();
    last_error = SUCCESS;
    return code;
}

const char *cudaGetErrorString(int code) {
    switch (code) {
    case SUCCESS: return "no error";
    case INVALID_VALUE: return "invalid argument";
    case OUT_OF_MEMORY: return "out of memory";
    case NOT_INITIALIZED: return "initialization error";
    case DEVICE_UNAVAILABLE: return "CUDA-capable device(s) is/are busy or unavailable";
    case NO_DEVICE: return "no CUDA-capable device is detected";
    case INVALID_DEVICE: return "invalid device ordinal";
    case INVALID_HANDLE: return "invalid resource handle";
    case DEVICE_ASSERT: return "device-side assert triggered";
    case NOT_SUPPORTED: return "operation not supported";
    default: return "unknown error";
    }
}

const char *cudaGetErrorName(int code) { return cudaGetErrorString(code); }

/* ---- Calls with nothing to do ---- */

#define SUCCEEDS(name) int name(void) { return SUCCESS; }
#define NEEDS_CONTEXT(name) int name(void) { return with_context(); }
#define ANSWERS(name, value) int name(int *out) { *out = value; return SUCCESS; }
#define REFUSED(name) int name(void) { return noted(NOT_SUPPORTED); }

SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(__cudaRegisterFunction)
SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(__cudaGetKernel)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(cudaDeviceEnablePeerAccess)

NEEDS_CONTEXT(cudaDeviceSynchronize)
NEEDS_CONTEXT(cudaStreamSynchronize)
NEEDS_CONTEXT(cudaStreamQuery)
NEEDS_CONTEXT(cudaStreamWaitEvent)
NEEDS_CONTEXT(cudaEventQuery)
NEEDS_CONTEXT(cudaEventSynchronize)

ANSWERS(cudaDriverGetVersion, VERSION)
ANSWERS(cudaRuntimeGetVersion, VERSION)
ANSWERS(cudaDeviceCanAccessPeer, false)
ANSWERS(cudaDeviceGetAttribute, 0)

/* A kernel that cpu_kernels.py did not take must fail, and not leave its output unwritten. */
REFUSED(__cudaLaunchKernel)
REFUSED(cudaLaunchKernel)
REFUSED(cudaLaunchKernelExC)

void *__cudaRegisterFatBinary(void) {
    static void *handle;
    return &handle;
}

/* ---- Streams ---- */

struct stream {
    int priority;
};

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = LEAST_PRIORITY;
    *greatest = GREATEST_PRIORITY;
    return with_context();
}

int cudaStreamCreateWithPriority(struct stream **out, unsigned flags, int priority) {
    int code = with_context();
    if (code) return code;
    if (priority > LEAST_PRIORITY) priority = LEAST_PRIORITY;
    if (priority < GREATEST_PRIORITY) priority = GREATEST_PRIORITY;
    *(*out = malloc(sizeof **out)) = (struct stream){priority};
    return SUCCESS;
}

int cudaStreamCreate(struct stream **out) { return cudaStreamCreateWithPriority(out, 0, 0); }
int cudaStreamCreateWithFlags(struct stream **out) { return cudaStreamCreate(out); }

int cudaStreamDestroy(struct stream *stream) {
    free(stream);
    return SUCCESS;
}

int cudaStreamGetPriority(struct stream *stream, int *priority) {
    bool is_default = (uintptr_t)stream <= (uintptr_t)cudaStreamPerThread;
    *priority = is_default ? LEAST_PRIORITY : stream->priority;
    return with_context();
}

int cudaStreamIsCapturing(void *stream, int *status) {
    *status = cudaStreamCaptureStatusNone;
    return SUCCESS;
}

int cudaStreamGetCaptureInfo(void *stream, int *status) {
    return cudaStreamIsCapturing(stream, status);
}

/* ---- Events ---- */

struct event {
    bool is_timed;
    /* The host's clock when it was recorded, or 0. */
    double milliseconds;
};

int cudaEventCreateWithFlags(struct event **out, unsigned flags) {
    int code = with_context();
    if (code) return code;
    *(*out = malloc(sizeof **out)) = (struct event){.is_timed = !(flags & cudaEventDisableTiming)};
    return SUCCESS;
}

int cudaEventCreate(struct event **out) { return cudaEventCreateWithFlags(out, cudaEventDefault); }

int cudaEventDestroy(struct event *event) {
    free(event);
    return SUCCESS;
}

int cudaEventRecord(struct event *event) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    if (event->is_timed) event->milliseconds = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    return with_context();
}

int cudaEventRecordWithFlags(struct event *event) { return cudaEventRecord(event); }

int cudaEventElapsedTime(float *milliseconds, struct event *start, struct event *end) {
    if (!start || !end || !start->milliseconds || !end->milliseconds) return noted(INVALID_HANDLE);
    *milliseconds = end->milliseconds - start->milliseconds;
    return SUCCESS;
}

/* ---- Devices ---- */

int cudaGetDeviceCount(int *count) {
    *count = 0;
    return noted(cuInit(0) ?: cuDeviceGetCount(count));
}

int cudaGetDevice(int *device) {
    *device = sim_current();
    return noted(cuInit(0));
}

/* Since CUDA 12 this makes a context. */
int cudaSetDevice(int device) { return noted(sim_use(device)); }

int cudaGetDeviceProperties(struct cudaDeviceProp *out, int device) {
    *out = (struct cudaDeviceProp){
        .totalGlobalMem = gpu_bytes(),
        .pciBusID = sim_gpu(device),
        .major = 8,
        .warpSize = 32,
        .multiProcessorCount = 80,
        .maxThreadsPerMultiProcessor = 2048,
        .maxThreadsPerBlock = 1024,
        .maxGridSize = {1 << 30, 65535, 65535},
        .maxThreadsDim = {1024, 1024, 64},
    };
    snprintf(out->name, sizeof out->name, "%s", gpu_name(sim_gpu(device)));
    return noted(cuInit(0) ?: cuDeviceGetUuid(out->uuid.bytes, device));
}

static int not_supported(void) { return NOT_SUPPORTED; }

int cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version, uint64_t flags,
                                     int *status) {
    *out = not_supported;
    if (strcmp(name, "cuDevicePrimaryCtxGetState") == 0) *out = cuDevicePrimaryCtxGetState;
    if (strcmp(name, "cuCtxGetCurrent") == 0) *out = cuCtxGetCurrent;
    if (status) *status = cudaDriverEntryPointSuccess;
    return SUCCESS;
}

/* ---- Memory ---- */

int cudaMemGetInfo(size_t *free, size_t *total) {
    struct usage usage;
    int code = with_context();
    if (code) return code;
    survey(sim_gpu(sim_current()), &usage);
    *total = gpu_bytes();
    *free = usage.used < *total ? *total - usage.used : 0;
    return SUCCESS;
}

int cudaMalloc(void **out, size_t bytes) { return with_context() ?: noted(sim_allocate(out, bytes)); }
int cudaFree(void *at) { return with_context() ?: noted(sim_free(at)); }
int cudaHostRegister(void *at, size_t bytes) { return with_context() ?: sim_pin(at, bytes); }
int cudaHostUnregister(void *at) { return noted(sim_free(at)); }

int cudaHostAlloc(void **out, size_t bytes) {
    int code = with_context();
    if (code) return code;
    return posix_memalign(out, 4096, bytes) ? noted(OUT_OF_MEMORY) : sim_pin(*out, bytes);
}

int cudaFreeHost(void *at) {
    int code = cudaHostUnregister(at);
    if (!code) free(at);
    return code;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *at) {
    int code = noted(cuInit(0));
    if (code) return code;
    int place = sim_place(at);
    *out = (struct cudaPointerAttributes){.type = cudaMemoryTypeDevice, .device = place};
    if (place == PINNED) out->type = cudaMemoryTypeHost;
    if (place == ORDINARY) out->type = cudaMemoryTypeUnregistered;
    return SUCCESS;
}

int cudaMemcpy(void *to, const void *from, size_t bytes) {
    int code = with_context();
    if (!code) memmove(sim_on_host(to), sim_on_host(from), bytes);
    return code;
}

int cudaMemset(void *to, int value, size_t bytes) {
    int code = with_context();
    if (!code) memset(sim_on_host(to), value, bytes);
    return code;
}

int cudaMemcpyAsync(void *to, const void *from, size_t bytes) { return cudaMemcpy(to, from, bytes); }
int cudaMemsetAsync(void *to, int value, size_t bytes) { return cudaMemset(to, value, bytes); }

int cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t bytes) {
    return cudaMemcpy(to, from, bytes);
}

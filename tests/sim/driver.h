/* What libcuda.so.1 offers the simulated runtime. A `device` is an ordinal of this process, and a
 * `gpu` an index of the machine. Functions return a code unless they say otherwise. */
#pragma once
#include <stddef.h>

#include "machine.h"

/* The driver and the runtime give these the same numbers. */
enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    DEVICE_UNAVAILABLE = 46,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    DEVICE_ASSERT = 710,
    NOT_SUPPORTED = 801,
    UNKNOWN = 999,
};

/* ---- driver.c ---- */

int cuInit(unsigned flags);
int cuDeviceGetCount(int *count);
int cuDeviceGetUuid(char uuid[16], int device);
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active);
int cuCtxGetCurrent(void **context);

/* The GPU behind a device, or -1. It does not initialise CUDA. */
int sim_gpu(int device);
/* The thread's device. */
int sim_current(void);
/* Makes a device the thread's, and gives it a context if it has none. */
int sim_use(int device);
/* Changes what the device's context holds. */
int sim_charge(int device, int64_t bytes);
/* The error that has ruined this process's contexts, if one has. */
int sim_lasting_error(void);

/* ---- memory.c ---- */

enum { PINNED = -1, ORDINARY = -2 };

int sim_allocate(void **out, size_t bytes);
int sim_free(void *at);
int sim_pin(void *at, size_t bytes);
/* The device that an address is on, or PINNED, or ORDINARY. */
int sim_place(const void *at);
/* Where the host can read and write what is at an address. */
void *sim_on_host(const void *at);

/* The simulated machine's state, which all its processes share through the folder $CUDA_SIM.
 *
 * A setting is a file in that folder; settings.txt lists them. An allocation is a sparse file
 * "alloc-GPU-PID-ANYTHING" of its size, on which a process holds flock. Like a descriptor of
 * /dev/nvidia0, the lock is inherited over fork and goes with its last holder. The memory is listed
 * under PID only while that process lives, but is used for as long as it is held.
 */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define MIB (1ULL << 20)
enum { MOST_GPUS = 8, MOST_PROCESSES = 256, TEXT_BYTES = 96 };

/* The layout is that of nvmlProcessInfo_v2_t. */
struct process {
    uint32_t pid;
    uint64_t bytes;
    uint32_t gpu_instance, compute_instance;
};

struct usage {
    /* With the driver's reserve, the display, and memory that no living process holds. */
    uint64_t used;
    /* The living processes that compute. */
    uint32_t count;
    struct process processes[MOST_PROCESSES];
};

/* Above any pid that Linux gives out. */
enum { FOREIGN_PID = 5000000, DISPLAY_PID = 4999999 };

bool is_set(const char *setting);
/* 0 where the setting is absent. */
uint64_t number(const char *setting);
/* The name of a setting of one GPU, such as "lost-0". It lasts until the thread's next call. */
const char *of_gpu(const char *setting, int gpu);
void wait_while(const char *setting);

int gpu_count(void);
uint64_t gpu_bytes(void);
/* Whether a device cgroup denies the file "nvidiaN", which is never opened. */
bool is_denied(int gpu);
const char *gpu_uuid(int gpu);
const char *gpu_name(int gpu);

void survey(int gpu, struct usage *usage);
/* A new allocation of this process: its descriptor, or -1. ftruncate changes its size. */
int hold(int gpu, uint64_t bytes);

/* Keeps other processes from allocating between a survey and the allocation that relies on it. */
int lock_machine(void);
void unlock_and_close(int fd);

/* libcuda.so.1: device memory and pinned memory.
 *
 * Device memory is a memfd mapped twice: without access at the device address, so that a host read
 * crashes as with a real card, and writable SHADOW above it, for copies and for cpu_kernels.py.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "driver.h"

#define BASE ((char *)0x200000000000ULL)
#define SHADOW (1ULL << 40)
#define PAGE (2 * MIB)

static struct block {
    char *at;
    size_t bytes;
    int place;
    struct block *next;
} *blocks;
static char *unused = BASE;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void remember(void *at, size_t bytes, int place) {
    struct block *block = malloc(sizeof *block);
    pthread_mutex_lock(&lock);
    *block = (struct block){at, bytes, place, blocks};
    blocks = block;
    pthread_mutex_unlock(&lock);
}

/* The link to the block around an address, which is null if there is none. Hold the lock. */
static struct block **find(const char *at) {
    struct block **link = &blocks;
    while (*link && !(at >= (*link)->at && at < (*link)->at + (*link)->bytes)) link = &(*link)->next;
    return link;
}

int sim_place(const void *at) {
    pthread_mutex_lock(&lock);
    struct block *block = *find(at);
    int place = block ? block->place : ORDINARY;
    pthread_mutex_unlock(&lock);
    return place;
}

void *sim_on_host(const void *at) {
    char *address = (char *)at;
    return address >= BASE && address < BASE + SHADOW ? address + SHADOW : address;
}

static void map(char *at, size_t bytes, int access, int fd) {
    if (mmap(at, bytes, access, MAP_SHARED | MAP_FIXED, fd, 0) != at) abort();
    madvise(at, bytes, MADV_DONTFORK);
}

int sim_allocate(void **out, size_t bytes) {
    *out = NULL;
    if (bytes > gpu_bytes()) return OUT_OF_MEMORY;
    bytes = (bytes + PAGE - 1) / PAGE * PAGE;
    int code = sim_charge(sim_current(), bytes);
    if (code || !bytes) return code;

    char *at = __atomic_fetch_add(&unused, bytes, __ATOMIC_RELAXED);
    int fd = memfd_create("simulated-gpu", MFD_CLOEXEC);
    /* A failure here is the host's, and must not pass for the GPU's. */
    if (at + bytes > BASE + SHADOW || ftruncate(fd, bytes)) abort();
    map(at, bytes, PROT_NONE, fd);
    map(at + SHADOW, bytes, PROT_READ | PROT_WRITE, fd);
    close(fd);
    remember(at, bytes, sim_current());
    *out = at;
    return SUCCESS;
}

int sim_pin(void *at, size_t bytes) {
    remember(at, bytes, PINNED);
    return SUCCESS;
}

int sim_free(void *at) {
    pthread_mutex_lock(&lock);
    struct block **link = find(at), *block = *link;
    if (block) *link = block->next;
    pthread_mutex_unlock(&lock);
    if (!block) return at ? INVALID_VALUE : SUCCESS;

    int code = SUCCESS;
    if (block->place != PINNED) {
        munmap(block->at, block->bytes);
        munmap(block->at + SHADOW, block->bytes);
        code = sim_charge(block->place, -block->bytes);
    }
    free(block);
    return code;
}
